"""Database connections, and the tasks that run SQL."""
