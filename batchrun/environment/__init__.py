"""What a machine provides for an attempt: a folder, files in and out, and confined commands."""
