"""Translates a Data Flow task into the steps of a `flow`. `pipeline` is the entry point."""
