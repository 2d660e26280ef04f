"""What the sandbox's first process does to itself before it runs anything. None can be undone."""

import ctypes
import errno
import os
import stat
import struct

from batchrun_sandbox.launcher.syscalls import call

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_NEW_LISTENER = 1 << 3
SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 1 << 5
LANDLOCK_CREATE_RULESET_VERSION = 1
LANDLOCK_RULE_PATH_BENEATH = 1

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
MAKE_CHAR, MAKE_BLOCK, TRUNCATE, IOCTL_DEV = 1 << 6, 1 << 11, 1 << 14, 1 << 15
RESOLVE_UNIX = 1 << 16
BIND_AND_CONNECT_TCP = 0b11
SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

# The Landlock ABI that first governs each thing.
ABI_TRUNCATE, ABI_TCP, ABI_IOCTL, ABI_SCOPES, ABI_UNIX_PATHS = 3, 4, 5, 6, 9


def kernel_abi() -> int:
    return call("landlock_create_ruleset", None, 0, LANDLOCK_CREATE_RULESET_VERSION)


def drop_privileges() -> None:
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    call("capset", header, bytes(24))


def restrict_files(abi: int, allow_network: bool, grants: list[str]) -> None:
    """Allow only *grants*: paths behind a letter, r to read, w to own, d and t for a device.

    A terminal, t, may be controlled too.
    """
    handled = (TRUNCATE << 1) - 1
    handled |= IOCTL_DEV if abi >= ABI_IOCTL else 0
    handled |= RESOLVE_UNIX if abi >= ABI_UNIX_PATHS else 0
    network = BIND_AND_CONNECT_TCP if abi >= ABI_TCP and not allow_network else 0
    scopes = SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if abi >= ABI_SCOPES else 0
    rights = {
        "r": EXECUTE | READ_FILE | READ_DIR,
        "w": handled & ~(MAKE_CHAR | MAKE_BLOCK | IOCTL_DEV),
        "d": READ_FILE | WRITE_FILE | TRUNCATE,
        "t": READ_FILE | WRITE_FILE | TRUNCATE | handled & IOCTL_DEV,
    }
    attributes = struct.pack("QQQ", handled, network, scopes)
    ruleset = call("landlock_create_ruleset", attributes, len(attributes), 0)
    for grant in grants:
        target = os.open(grant[1:], os.O_PATH)
        allowed = rights[grant[0]]
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            allowed &= ~READ_DIR
        rule = struct.pack("=Qi", allowed, target)
        call("landlock_add_rule", ruleset, LANDLOCK_RULE_PATH_BENEATH, rule, 0)
        os.close(target)
    call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


def restrict_calls(program: bytes) -> int:
    """Install a seccomp filter. Returns the descriptor on which its brokered calls arrive."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    # The second flag keeps a signal from interrupting a call that the broker has taken up.
    flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
    try:
        return call("seccomp", SECCOMP_SET_MODE_FILTER, flags, header)
    except OSError as exc:
        if exc.errno == errno.EBUSY:
            raise OSError("something else, such as WSL, brokers system calls here") from exc
        raise
