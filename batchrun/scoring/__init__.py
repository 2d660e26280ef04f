"""From an answer and a workspace to a verdict."""
