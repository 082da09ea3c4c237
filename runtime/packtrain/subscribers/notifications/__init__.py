"""Notifications about runs: their text, their delivery through the outbox, and two channels."""
