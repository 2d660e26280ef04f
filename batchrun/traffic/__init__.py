"""Between a turn and the wire: pacing, retries, blame, prices and budgets."""
