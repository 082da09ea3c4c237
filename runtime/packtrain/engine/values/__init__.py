"""Variable cells and secrets."""
