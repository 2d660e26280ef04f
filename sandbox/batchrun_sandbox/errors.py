class SandboxError(Exception):
    """An operation was refused, or a command could not be confined."""
