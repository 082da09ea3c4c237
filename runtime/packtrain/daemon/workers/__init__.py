"""The worker processes in which the daemon executes runs."""
