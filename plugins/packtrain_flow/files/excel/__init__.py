"""Reading, writing and appending to Excel workbooks."""
