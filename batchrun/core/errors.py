"""The exception tree. Each subclass exists because someone handles it differently."""

import contextlib
import errno
from collections.abc import Iterator

from batchrun.core.result import Reason, StopReason


class Note(str):
    """A warning that tells of something routine."""

    __slots__ = ()


def labelled(warning: str) -> str:
    return f"{'note' if isinstance(warning, Note) else 'warning'}: {warning}"


class BatchrunError(Exception):
    """Base of every error that batchrun raises on purpose."""

    http_error: dict[str, object] | None = None  # the status and words of a server's reply


class UsageError(BatchrunError, ValueError):
    """Bad settings or input. Nothing ran."""


class JobFileError(UsageError):
    """One or more lines of the jobs file cannot run."""


class LockedError(BatchrunError, RuntimeError):
    """Another run holds the folder."""


class ToolError(BatchrunError):
    """A call failed. The model reads the message and may try something else."""


class ToolUnavailable(ToolError):
    """The tool's server is at fault, and not the call. The job's row gets a warning too."""


class RunStopped(BatchrunError):
    """No further job can succeed, so the run ends with the rest pending."""

    def __init__(self, reason: StopReason, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.reason = reason
        self.signal = signal

    def __reduce__(self) -> tuple[type["RunStopped"], tuple[StopReason, str, int]]:
        return RunStopped, (self.reason, str(self), self.signal)


class JobFailed(BatchrunError):
    """This attempt fails and the other jobs carry on. `text` is the answer so far."""

    def __init__(self, reason: Reason, message: str, text: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.text = text

    def __reduce__(self) -> tuple[type["JobFailed"], tuple[Reason, str, str]]:
        return JobFailed, (self.reason, str(self), self.text)


class CheckCutOff(JobFailed):
    """The check gave no verdict, and neither it nor the job is at fault."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.CHECK_ERROR, f"The check gave no verdict. {cause}")


class Refused(JobFailed):
    """The server turned the request down, and would again. The breaker finds whose fault that is.

    *if_shared* is what it means when every request is refused so.
    """

    def __init__(
        self,
        said: str,
        fix: str,
        if_shared: RunStopped | None = None,
        reason: Reason = Reason.BAD_REQUEST,
    ) -> None:
        super().__init__(reason, f"{said} {fix}")
        self.said, self.if_shared = said, if_shared


class NotGranted(ValueError):
    """An input needs something that only the user can allow."""


class NotNow(ValueError):
    """An input could not be fetched, and later may be."""


class CannotGoOn(BatchrunError):
    """A turn must start afresh. The message completes "since ..."."""


class WorkerLost(BatchrunError):
    """The machine that had the attempt is gone or full, through no known fault of the job."""


class TransientModelError(BatchrunError):
    """The request may succeed if repeated, which uses one of the job's retries."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class RateLimited(TransientModelError):
    """The server pushed back. This slows the whole run and uses no retry."""


class Unavailable(TransientModelError):
    """The server says that it is not serving."""


class Unreachable(TransientModelError):
    """No connection could be made."""


class Cut(TransientModelError):
    """The network, and not the content, ended a reply."""


class Dropped(TransientModelError):
    """No reply began: the connection closed, or a gateway gave up waiting."""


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


_PACKAGES = {
    "math": "math-verify",
    "mcp": "mcp",
    "parquet": "pyarrow",
    "xlsx": "openpyxl xlsxwriter",
}


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an extra, or of a package of that name."""
    try:
        yield
    except ImportError as exc:
        advice = f"This needs {extra}: pip install {extra}"
        if extra in _PACKAGES:
            advice = (
                f"This needs the `{extra}` extra: pip install '.[{extra}]' in batchrun's folder, "
                f"or pip install {_PACKAGES[extra]}"
            )
        raise UsageError(advice) from exc
