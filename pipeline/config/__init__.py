"""The recipe schema, its YAML loader and overrides, and the bundled recipes."""
