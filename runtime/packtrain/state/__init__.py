"""The state file: an append-only journal of events, and the tables and files beside it."""
