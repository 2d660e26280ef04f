"""Attempts on other machines, through Ray."""
