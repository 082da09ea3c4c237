"""The database sessions that the steps of a flow share, and inserts into tables."""
