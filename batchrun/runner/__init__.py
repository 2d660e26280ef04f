"""A run: the worker pool, attempts, pacing, budgets and stopping."""
