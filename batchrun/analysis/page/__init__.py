"""What the page of `report` and `compare` is made of: its data, and its script."""
