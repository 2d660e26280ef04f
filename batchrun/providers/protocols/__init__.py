"""One module for each protocol: how it writes a request and reads a reply."""
