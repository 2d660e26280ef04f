"""`agent_command`: a program of the user's takes the turn, and asks the model through a gateway."""
