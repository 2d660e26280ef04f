"""The run folder: its lock, manifest, results and traces."""
