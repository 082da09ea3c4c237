"""The base classes and field types from which definitions and settings are built."""
