"""Starting and resuming a run. `run_launcher` is the entry point."""
