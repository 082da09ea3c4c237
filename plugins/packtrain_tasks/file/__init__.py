"""The `file` task."""

from packtrain_tasks.file.task import File

__all__ = ["File"]
