"""The operators and functions. Each module exports `RULES`, which the type checker merges."""
