"""The product's values, and what every layer shares. Nothing here opens a file or a socket."""
