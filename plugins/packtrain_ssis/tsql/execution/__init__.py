"""Connections and sessions that execute T-SQL scripts on a target database."""
