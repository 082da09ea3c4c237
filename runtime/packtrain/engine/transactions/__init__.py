"""Units of work, and the sessions and variable writes that they commit."""
