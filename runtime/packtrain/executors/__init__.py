"""The `process` executor, and the components for building other executors.

An executor only launches a child process and transports its bytes. `ProcessWorker` implements the
protocol for this machine, and `DistantWorker` for another one.
"""

from packtrain.executors.code_archive import Archives
from packtrain.executors.parent.launchers import Launched, Launcher, LocalLauncher, local_launcher
from packtrain.executors.parent.local_worker import ProcessWorker
from packtrain.executors.parent.remote_worker import DistantWorker

__all__ = [
    "Archives",
    "DistantWorker",
    "Launched",
    "Launcher",
    "LocalLauncher",
    "ProcessWorker",
    "local_launcher",
]
