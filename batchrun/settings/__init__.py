"""Each setting's one declaration, its parser, and where its value comes from."""
