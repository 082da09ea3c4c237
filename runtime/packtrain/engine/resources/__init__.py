"""Concurrency slots, writer locks and database sessions that the frames of a run share."""
