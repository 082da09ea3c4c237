"""Starting and resuming the runs of jobs on their schedules."""
