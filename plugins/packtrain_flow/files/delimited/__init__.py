"""Reading and writing delimited text, such as CSV."""
