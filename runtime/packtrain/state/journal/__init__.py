"""Serialization, queries and retention for the journal of events."""
