"""Turning definitions into frames, task settings, loop items and child packages."""
