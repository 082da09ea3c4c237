"""State and helpers that the control flow and data flow readers share."""
