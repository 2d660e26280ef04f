"""Workspaces, file access that cannot leave them, and commands confined by the kernel."""
