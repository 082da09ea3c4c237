"""One reader for each SSIS task type. `registry` selects the reader."""
