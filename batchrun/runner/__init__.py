"""One run: checks before it, the workers, each job's row, and its end."""
