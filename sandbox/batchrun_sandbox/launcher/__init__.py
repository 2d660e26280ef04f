"""The program that confines one command with Landlock and seccomp, and supervises it.

It starts once for each command, so it imports as little as it can: `_socket` and `_signal`
rather than their wrappers, and not `typing`.
"""
