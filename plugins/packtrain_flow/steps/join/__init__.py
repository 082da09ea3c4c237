"""The `join` step."""
