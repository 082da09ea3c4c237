"""The checks and the recovery that precede a resume."""
