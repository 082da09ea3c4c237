"""The protocol between a parent and its child process."""
