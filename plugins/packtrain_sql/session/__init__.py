"""The session interface, and the base classes that the drivers extend."""
