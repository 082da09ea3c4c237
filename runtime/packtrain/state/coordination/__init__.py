"""Signals, waits and pools, which coordinate all runs and processes on a state file."""
