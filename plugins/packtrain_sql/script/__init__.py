"""Parsing of SQL scripts, and generation of SQL statements."""
