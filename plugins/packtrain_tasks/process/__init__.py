"""The `process` task."""

from packtrain_tasks.process.task import Process

__all__ = ["Process"]
