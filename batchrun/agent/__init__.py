"""Taking a turn: the loop, its tools, and what counts as an answer."""
