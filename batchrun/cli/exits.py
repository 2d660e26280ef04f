from enum import IntEnum

from batchrun.core.errors import BatchrunError, LockedError, RunStopped, UsageError


class Exit(IntEnum):
    OK = 0
    OUTSIDE_LIMITS = 1
    BAD_USAGE = 2
    STOPPED = 3
    LOCKED = 4
    BUG = 70


def exit_for(error: BatchrunError) -> int:
    if isinstance(error, RunStopped):
        return 128 + error.signal if error.signal else Exit.STOPPED
    if isinstance(error, LockedError):
        return Exit.LOCKED
    return Exit.BAD_USAGE if isinstance(error, UsageError) else Exit.BUG
