class SandboxError(Exception):
    """An operation was refused, or a command could not be confined."""


class NotStarted(SandboxError):
    """The sandbox did not come up, so nothing of the command has run."""
