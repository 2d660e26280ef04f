"""A module for each protocol, which writes its requests and reads its replies."""
