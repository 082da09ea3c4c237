"""The `aggregate` step."""
