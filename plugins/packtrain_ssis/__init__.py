"""Loads SSIS packages into the packtrain model, and provides the `ssis` and `dtexec` commands."""
