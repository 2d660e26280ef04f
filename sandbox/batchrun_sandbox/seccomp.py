"""The seccomp filters: tables of rules, and their translation to classic BPF.

A filter is a deny list. Calls of another architecture kill the process, and calls newer than
the table get ENOSYS.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterable

from batchrun_sandbox.launcher import broker, confine, syscalls

ALLOW, ASK_BROKER, KILL, ERRNO = 0x7FFF0000, 0x7FC00000, 0x80000000, 0x00050000
EPERM, ENOSYS, PRETEND_SUCCESS = ERRNO | errno.EPERM, ERRNO | errno.ENOSYS, ERRNO

LOAD, AND, RETURN, IF_EQUAL, IF_ABOVE = 0x20, 0x54, 0x06, 0x15, 0x25
NUMBER_OFFSET, ARCH_OFFSET, ARGUMENTS_OFFSET = 0, 4, 16

CLONE_NEWUSER = 0x10000000
SOCKET_TYPE_MASK = 0xF
AF_NETLINK = 16
F_SETOWN, F_SETOWN_EX, F_SETLEASE, F_NOTIFY = 8, 15, 1024, 1026
HARMLESS_IOCTLS = {
    "TCGETS": 0x5401,
    "TCGETS2": 0x802C542A,
    "TIOCGPGRP": 0x540F,
    "TIOCGWINSZ": 0x5413,
    "FIONREAD": 0x541B,
    "FIONBIO": 0x5421,
    "FIONCLEX": 0x5450,
    "FIOCLEX": 0x5451,
}
# Of a terminal's calls, those that neither type into it nor reach the console. A command can
# open no terminal but one that it made.
TERMINAL_IOCTLS = {
    "TCSETS": 0x5402,
    "TCSETSW": 0x5403,
    "TCSETSF": 0x5404,
    "TCSETS2": 0x402C542B,
    "TCSETSW2": 0x402C542C,
    "TCSETSF2": 0x402C542D,
    "TCSBRK": 0x5409,
    "TCXONC": 0x540A,
    "TCFLSH": 0x540B,
    "TIOCSCTTY": 0x540E,
    "TIOCSPGRP": 0x5410,
    "TIOCSWINSZ": 0x5414,
    "TIOCPKT": 0x5420,
    "TIOCNOTTY": 0x5422,
    "TIOCGSID": 0x5429,
    "TIOCGPTN": 0x80045430,
    "TIOCSPTLCK": 0x40045431,
}
TIOCGPTPEER = 0x5441
O_TMPFILE_BIT = 0x400000

# Ways into other processes, the user's keys, or the kernel's widest surfaces.
ALWAYS_REFUSED = """
    ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp add_key request_key
    keyctl bpf perf_event_open userfaultfd syslog unshare setns io_uring_setup io_uring_enter
    io_uring_register
"""
# What bubblewrap's namespaces hide, and Landlock does not govern.
SHARED_WITH_HOST = """
    shmget shmat shmctl semget semop semctl semtimedop msgget msgsnd msgrcv msgctl mq_open
    mq_unlink inotify_add_watch fanotify_init ioprio_set utime utimes futimesat file_setattr
"""
ONLY_ON_SELF = """
    prlimit64 sched_setparam sched_setscheduler sched_setaffinity sched_setattr migrate_pages
    move_pages
"""
OWNER_CALLS = "chown fchown lchown fchownat"
IDENTITY_CALLS = """
    setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups capset
"""

Code = list[tuple[int, int, int, int]]  # operation, jump if true, jump if false, operand
Rules = dict[str, Code]


def for_bwrap(unix_sockets: bool) -> bytes:
    # A network namespace holds IP; it does not hold families such as vsock.
    rules = _common(network=True, unix_sockets=unix_sockets)
    if os.geteuid() == 0:  # for whom tar and cp -a set owners, though no other exists inside
        rules |= _each(OWNER_CALLS.split(), PRETEND_SUCCESS)
    return assemble(rules)


def for_image(unix_sockets: bool) -> bytes:
    """Packages give files away and change users, and no user but root exists inside."""
    pretended = _each(f"{OWNER_CALLS} {IDENTITY_CALLS}".split(), PRETEND_SUCCESS)
    return assemble(_common(network=True, unix_sockets=unix_sockets) | pretended)


def for_landlock(network: bool, abi: int) -> bytes:
    rules = _common(network, unix_sockets=abi >= confine.ABI_UNIX_PATHS)
    rules |= _each(SHARED_WITH_HOST.split(), EPERM)
    rules |= _each(OWNER_CALLS.split(), PRETEND_SUCCESS)  # tar and cp -a give up otherwise
    rules |= _each([name for name in syscalls.TABLE if "xattr" in name], ERRNO | errno.EOPNOTSUPP)
    rules |= _each(broker.FILE_CALLS, ASK_BROKER)
    rules |= dict.fromkeys(ONLY_ON_SELF.split(), _when(0, [0], ALLOW) + _give(EPERM))
    rules["setpriority"] = _unless(0, 0, EPERM) + _unless(1, 0, EPERM) + _give(ALLOW)
    rules["ioctl"] = (
        _when(1, (HARMLESS_IOCTLS | TERMINAL_IOCTLS).values(), ALLOW)
        + _when(1, [TIOCGPTPEER], ASK_BROKER)
        + _give(ERRNO | errno.ENOTTY)
    )
    rules["open"] = _when(1, [0, os.O_CLOEXEC], ASK_BROKER) + _give(ALLOW)  # glibc never calls it
    rules["openat"] = _when(2, [O_TMPFILE_BIT], ASK_BROKER, mask=O_TMPFILE_BIT) + _give(ALLOW)
    rules["fcntl"] = _when(1, [F_SETOWN, F_SETOWN_EX, F_SETLEASE, F_NOTIFY], EPERM) + _give(ALLOW)
    if abi < confine.ABI_SCOPES:
        rules |= _each(broker.SIGNAL_CALLS, ASK_BROKER)
        rules["pidfd_send_signal"] = _give(ENOSYS)
    return assemble(rules)


def _common(network: bool, unix_sockets: bool) -> Rules:
    rules = _each(ALWAYS_REFUSED.split(), EPERM)
    rules["clone"] = _when(0, [CLONE_NEWUSER], EPERM, mask=CLONE_NEWUSER) + _give(ALLOW)
    rules["clone3"] = _give(ENOSYS)  # its flags cannot be read; the C library falls back
    families: list[int] = [socket.AF_INET, socket.AF_INET6, AF_NETLINK] if network else []
    families += [socket.AF_UNIX] if unix_sockets else []
    rules["socket"] = _when(0, families, ALLOW) + _give(EPERM)
    # One end of a datagram pair can still be aimed at any other socket.
    connected = [socket.SOCK_STREAM, socket.SOCK_SEQPACKET]
    rules["socketpair"] = (
        _unless(0, socket.AF_UNIX, EPERM)
        + _when(1, connected, ALLOW, mask=SOCKET_TYPE_MASK)
        + _give(ALLOW if unix_sockets else EPERM)
    )
    return rules


def _give(action: int) -> Code:
    return [(RETURN, 0, 0, action)]


def _each(names: Iterable[str], action: int) -> Rules:
    return dict.fromkeys(names, _give(action))


def _load(argument: int) -> Code:
    """The low 32 bits, which is all that the kernel reads of the arguments tested here."""
    return [(LOAD, 0, 0, ARGUMENTS_OFFSET + 8 * argument)]


def _when(argument: int, values: Iterable[int], action: int, mask: int = 0xFFFFFFFF) -> Code:
    code = [*_load(argument), (AND, 0, 0, mask)]
    for value in values:
        code += [(IF_EQUAL, 0, 1, value), *_give(action)]
    return code


def _unless(argument: int, value: int, action: int) -> Code:
    return [*_load(argument), (IF_EQUAL, 1, 0, value), *_give(action)]


def assemble(rules: Rules) -> bytes:
    code: Code = [
        (LOAD, 0, 0, ARCH_OFFSET),
        (IF_EQUAL, 1, 0, syscalls.audit_arch()),
        *_give(KILL),
        (LOAD, 0, 0, NUMBER_OFFSET),
        (IF_ABOVE, 0, 1, syscalls.NEWEST_KNOWN),  # x32 calls are numbered above it too
        *_give(ENOSYS),
    ]
    for name, body in rules.items():
        if (number := syscalls.number(name)) is not None:
            code += [(IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code + _give(ALLOW))
