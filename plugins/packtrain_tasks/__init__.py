"""The built-in task types that need no database."""
