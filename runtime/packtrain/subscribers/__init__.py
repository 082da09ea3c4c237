"""The event subscribers that the runtime attaches to a run."""
