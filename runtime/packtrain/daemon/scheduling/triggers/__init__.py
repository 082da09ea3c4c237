"""Starting jobs from their triggers."""
