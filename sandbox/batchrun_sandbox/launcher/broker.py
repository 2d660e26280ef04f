"""Answers the calls that Landlock does not govern: modes, times and, on old kernels, signals.

A call that names a path never continues in the caller, which could change the path after it
was checked. The broker opens the object, checks that, and makes the change itself.

It also opens what Landlock could grant only with much else: a nameless file in /tmp, the other
end of a terminal that the caller made, and what a sanitizer reads about its own process.
"""

import errno
import fcntl
import os
import struct

from batchrun_sandbox.launcher import syscalls

FILE_CALLS = ("chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat")
SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
OPEN_CALLS = ("open", "openat", "ioctl")
_ABOUT_ITSELF = (b"/proc/self/cmdline", b"/proc/self/environ", b"/proc/self/maps")
_NAMES = {syscalls.number(name): name for name in FILE_CALLS + SIGNAL_CALLS + OPEN_CALLS}

NOTIF_ADDFD, ADDFD_AND_ANSWER = 0x40182103, 2
NOTIF_RECV, NOTIF_SEND, NOTIF_ID_VALID = 0xC0502100, 0xC0182101, 0x40082102
NOTIF_FORMAT = "=QIIiIQ6Q"  # id, thread, flags, call, architecture, address, arguments
RESPONSE_FORMAT = "=QqiI"  # id, value, error, flags
FLAG_CONTINUE = 1
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000
PATH_MAX = 4096
TIMES_SIZE = 32
PLAIN_MODE_BITS = 0o1777  # not setuid or setgid


def answer(listener: int, folders: list[str]) -> None:
    """Serve one waiting call. *folders* are those that the command owns, its home last."""
    notice = bytearray(struct.calcsize(NOTIF_FORMAT))
    try:
        fcntl.ioctl(listener, NOTIF_RECV, notice)
    except OSError:
        return  # the caller was killed meanwhile
    ident, thread, _, number, _, _, *arguments = struct.unpack(NOTIF_FORMAT, notice)
    name = _NAMES[number]
    error = flags = 0
    try:
        if name in SIGNAL_CALLS:
            _check_signal(name, _signed(arguments[0]))
            flags = FLAG_CONTINUE  # its target is a plain number, which cannot be swapped
        elif name not in OPEN_CALLS:
            _change_file(name, arguments, thread, folders, listener, ident)
        elif (opened := _open_for(name, arguments, thread, folders[-1])) is not None:
            _hand_over(opened, arguments[1 if name == "open" else 2], listener, ident)
            return
        else:
            flags = FLAG_CONTINUE  # whatever path it names by then, Landlock governs it
    except OSError as exc:
        error = exc.errno or errno.EPERM
    except OverflowError:
        error = errno.EFAULT
    try:
        fcntl.ioctl(listener, NOTIF_SEND, struct.pack(RESPONSE_FORMAT, ident, 0, -error, flags))
    except OSError:
        return


def _open_for(name: str, arguments: list[int], thread: int, home: str) -> int | None:
    if name == "ioctl":
        return _open_peer(thread, _signed(arguments[0]))
    try:
        path = _read(thread, arguments[name == "openat"], PATH_MAX).partition(b"\0")[0]
    except OSError:
        return None
    if name == "openat" and path == b"/tmp":
        how = arguments[2] & (os.O_ACCMODE | os.O_EXCL | os.O_APPEND)
        return os.open(home, os.O_TMPFILE | how, 0o600)
    if name == "open" and path in _ABOUT_ITSELF:
        return os.open(path.replace(b"self", b"%d" % thread), os.O_RDONLY)
    return None


def _hand_over(opened: int, flags: int, listener: int, ident: int) -> None:
    """Make a copy of the descriptor *opened* the call's result."""
    try:
        request = struct.pack("=QIIII", ident, ADDFD_AND_ANSWER, opened, 0, flags & os.O_CLOEXEC)
        fcntl.ioctl(listener, NOTIF_ADDFD, request)
    finally:
        os.close(opened)


def _open_peer(thread: int, master: int) -> int:
    def index() -> int:
        with open(f"/proc/{thread}/fdinfo/{master}", "rb") as file:
            for line in file:
                if line.startswith(b"tty-index:"):
                    return int(line.split()[1])
        raise OSError(errno.ENOTTY, "not a terminal's master")

    peer = os.open(f"/dev/pts/{(number := index())}", os.O_RDWR | os.O_NOCTTY)
    try:
        # Until it was open, the number could have passed to someone else's terminal.
        if index() != number:
            raise OSError(errno.EBADF, "closed meanwhile")
    except OSError:
        os.close(peer)
        raise
    return peer


def _change_file(
    name: str, arguments: list[int], thread: int, folders: list[str], listener: int, ident: int
) -> None:
    first, second, third, fourth, *_ = arguments
    start, address, value, flags = {
        "chmod": (AT_FDCWD, first, second, 0),
        "fchmod": (first, 0, second, 0),
        "fchmodat": (first, second, third, 0),
    }.get(name, (first, second, third, fourth))
    path = _read(thread, address, PATH_MAX).partition(b"\0")[0] if address else b""
    times = _read(thread, value, TIMES_SIZE) if name == "utimensat" and value else None
    if (address and not path and not flags & AT_EMPTY_PATH) or (times and len(times) < TIMES_SIZE):
        raise OSError(errno.ENOENT, "no such path")
    target = _open(thread, _signed(start), os.fsdecode(path), flags)
    try:
        # The thread's number could have been reused while its memory and folders were read.
        fcntl.ioctl(listener, NOTIF_ID_VALID, struct.pack("Q", ident))
        link = f"/proc/self/fd/{target}"
        if not f"{os.readlink(link)}/".startswith(tuple(f"{folder}/" for folder in folders)):
            raise OSError(errno.EPERM, "outside the workspace")
        if name == "utimensat":
            syscalls.call("utimensat", target, b"", times, AT_EMPTY_PATH)
        elif os.fstat(target).st_mode & 0o170000 == 0o120000:
            raise OSError(errno.EOPNOTSUPP, "a link has no mode")
        else:
            os.chmod(link, value & PLAIN_MODE_BITS)
    finally:
        os.close(target)


def _open(thread: int, start: int, path: str, flags: int) -> int:
    """Open what *path* means to *thread*, without reading or changing it."""
    base = f"/proc/{thread}/cwd" if start == AT_FDCWD else f"/proc/{thread}/fd/{start}"
    if not path:
        return os.open(base, os.O_PATH)
    if path.startswith("/proc/self/"):  # how the C library changes a file that it has open
        path = f"/proc/{thread}/" + path.removeprefix("/proc/self/")
    no_follow = os.O_NOFOLLOW if flags & AT_SYMLINK_NOFOLLOW else 0
    return os.open(os.path.join(base, path), os.O_PATH | no_follow)


def _read(thread: int, address: int, size: int) -> bytes:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def _check_signal(name: str, target: int) -> None:
    if name == "kill" and target <= 0:
        # A group lies within one session, and the command's sessions hold only its processes.
        if target == 0 or any(_status(pid)[1] == -target for pid in descendants()):
            return
        if target != -1:
            os.killpg(-target, 0)  # which tells a group that has ended from someone else's
        raise OSError(errno.EPERM, "not the command's group")
    ancestor = _status(target)[0]
    if ancestor < 0:
        raise OSError(errno.ESRCH, "no such process")
    while ancestor != os.getpid():
        if ancestor <= 1:
            raise OSError(errno.EPERM, "not the command's process")
        ancestor = _status(ancestor)[0]


def descendants() -> list[int]:
    """Every process below this one."""
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        children.setdefault(_status(int(entry))[0], []).append(int(entry))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _status(pid: int) -> tuple[int, int]:
    """A process's parent and group, or -1 for both if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return int(fields[1]), int(fields[2])
    except (OSError, IndexError):
        return -1, -1


def _signed(word: int) -> int:
    """The C int in a 64-bit argument."""
    return (word + 2**31) % 2**32 - 2**31
