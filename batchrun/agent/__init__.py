"""One bounded turn: the loop, its tools, and the checks on its answer."""
