"""The parent side of a child process: launching it, and sending it tasks."""
