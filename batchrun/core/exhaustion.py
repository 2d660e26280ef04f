"""Telling a machine that has run out of memory or threads from a bug."""

import errno


def shortage(error: BaseException) -> str | None:
    """What to tell the user, if *error* or one in its group comes from such a want."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(shortage, error.exceptions)), None)
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return (
            "This machine has no memory for another thread, or allows no more. "
            "Raise the limit on memory or on processes, or lower --concurrency."
        )
    if (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, ImportError) and "failed to map segment" in str(error))
    ):
        return "This machine ran out of memory. Allow it more, or lower --concurrency."
    return None
