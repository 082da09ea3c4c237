"""Acquiring database sessions for tasks."""
