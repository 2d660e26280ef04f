"""The program that confines commands with Landlock and seccomp, and supervises them.

Python takes longer to start than most commands take to run, so one launcher serves a whole run
and forks for each sandbox. It imports little, which keeps those forks quick.
"""

import os
import sys


def command(module: str) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that run a module of this package in a bare Python."""
    packages = os.path.abspath(f"{__file__}/../../..")
    code = (
        f"import sys; sys.path.append({packages!r}); from {__name__}.{module} import main; main()"
    )
    env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    return [sys.executable, "-I", "-S", "-c", code], env
