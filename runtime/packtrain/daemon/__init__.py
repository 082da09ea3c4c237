"""Unattended execution of jobs: the scheduler, worker processes, the HTTP API and the web page."""

lazy from packtrain.daemon.host import Daemon
lazy from packtrain.daemon.scheduling.scheduler import Scheduler

__all__ = ["Daemon", "Scheduler"]
