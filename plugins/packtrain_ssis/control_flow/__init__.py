"""Translates a package's control flow, variables and connections into raw settings."""
