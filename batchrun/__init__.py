"""Run a file of prompts as bounded, sandboxed agent turns."""

from batchrun.version import __version__ as __version__

__all__ = ["Run", "arun", "compare", "load", "run", "scorer", "tool"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from batchrun.api import Run, arun, compare, load, run
    from batchrun.core.tool import scorer, tool
else:

    def __getattr__(name: str) -> object:
        """Loading waits until now, so that the command can take a Ctrl-C from its first moment."""
        if name not in __all__:
            raise AttributeError(f"module 'batchrun' has no attribute {name!r}")
        module = "batchrun.core.tool" if name in ("scorer", "tool") else "batchrun.api"
        return getattr(__import__(module, fromlist=[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
