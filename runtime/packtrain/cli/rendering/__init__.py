"""Renderers that display a run's events as lines, as JSON or as a tree."""
