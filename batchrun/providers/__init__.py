"""The protocols that model servers speak, around one HTTP path, and the embedded engine."""
