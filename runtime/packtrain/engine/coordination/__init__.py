"""The coordination of a run with others: its pools, and its waits for signals and approvals."""
