"""The run folder: its place, lock, manifest, results and traces."""
