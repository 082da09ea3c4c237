"""Compiling typed expressions to DuckDB SQL."""
