"""What happened in a run: summaries, comparisons, exports and the report."""
