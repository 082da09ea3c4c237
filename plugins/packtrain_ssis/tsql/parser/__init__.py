"""Parsing of T-SQL text into a `Script` of control flow and statements."""
