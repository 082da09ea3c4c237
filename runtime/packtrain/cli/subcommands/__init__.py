"""The built-in commands. Register a new one in `packtrain.cli.group`."""
