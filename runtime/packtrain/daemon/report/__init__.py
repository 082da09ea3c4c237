"""The data that the web page shows for a run: its task graph, timeline and log."""
