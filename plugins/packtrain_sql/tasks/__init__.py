"""The `sql` and `maintenance` task types."""
