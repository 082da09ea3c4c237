"""Conversion and buffering of Arrow data for database sessions."""
