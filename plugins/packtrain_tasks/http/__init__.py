"""The `http` task, and connections to web servers."""

from packtrain_tasks.http.connection import HttpServer
from packtrain_tasks.http.task import Http

__all__ = ["Http", "HttpServer"]
