"""Run a file of prompts as bounded, sandboxed agent turns."""

from batchrun.api import Run, arun, compare, load, run
from batchrun.core.tool import scorer, tool
from batchrun.version import __version__ as __version__

__all__ = ["Run", "arun", "compare", "load", "run", "scorer", "tool"]
