"""Checking a package without running it."""
