"""One reader for each type of data flow component."""
