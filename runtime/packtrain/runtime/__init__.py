"""Connects the lower layers into `Runtime`, for host applications and the command line."""

from packtrain.runtime.api import Runtime
from packtrain.runtime.result import Result, TaskResult
from packtrain.runtime.runs.live_run import Run

__all__ = ["Result", "Run", "Runtime", "TaskResult"]
