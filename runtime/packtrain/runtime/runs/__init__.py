"""Handles on runs, and views of their progress."""
