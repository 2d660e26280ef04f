"""Finding and measuring a sandbox's processes from outside, where /proc allows it."""

import contextlib
import os
import re
import signal
from collections.abc import Collection, Iterable

IS_POSSIBLE = os.path.exists("/proc/thread-self/children")
_MEMORY = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)


def children(pid: int, thread: int | str | None = None) -> list[int]:
    return list(map(int, _read(f"/proc/{pid}/task/{thread or pid}/children").split()))


def below(launchers: Collection[int], spared: Collection[int] = ()) -> dict[int, list[str]]:
    """The threads of each process under *launchers*, but for the *spared* and all under them."""
    found: dict[int, list[str]] = {}
    waiting = [child for pid in launchers for child in children(pid) if child not in launchers]
    for pid in waiting:
        if pid not in spared and pid not in found:
            with contextlib.suppress(OSError):
                found[pid] = os.listdir(f"/proc/{pid}/task")
                waiting += [child for thread in found[pid] for child in children(pid, thread)]
    return found


def memory(pid: int, threads: list[str]) -> int:
    """Bytes that a process has written to. Any thread can say, but the first may have ended."""
    for thread in threads[:2]:
        if amounts := _MEMORY.findall(_read(f"/proc/{pid}/task/{thread}/status")):
            return 1024 * sum(map(int, amounts))
    return 0


def offer_to_oom_killer(pid: int) -> None:
    """If memory runs out before a poll sees it, the kernel is to take these, not the runner."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", 0) as file:
        file.write(b"1000")


def kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
