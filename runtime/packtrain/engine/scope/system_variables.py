"""The `System::` variables that every frame can read."""

import os
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any
lazy import socket

from packtrain.engine.frame import Frame, create_guid
from packtrain.expressions import freeze


def _get_container_start_time(frame: Frame) -> datetime:
    elapsed = frame.run.loop.time() - frame.started_at if frame.started_at else 0
    return datetime.now().astimezone() - timedelta(seconds=elapsed)


def _get_execution_guid(frame: Frame) -> str:
    """It is unique to one call of a package, survives a resume, and ends in the run's id."""
    caller = frame.package.caller
    caller_path = caller.path if caller else ""
    return create_guid(f"{frame.run.id}/{caller_path}", frame.run.id)


def _get_package_id(frame: Frame) -> str:
    while frame.parent and frame.parent.package is frame.package:
        frame = frame.parent
    return frame.id


def _get_package_name(frame: Frame) -> str:
    package = frame.package.definition
    return package.display_name or package.name


SYSTEM_VARIABLES: Mapping[str, Callable[[Frame], Any]] = {
    "ContainerStartTime": _get_container_start_time,
    "ExecutionInstanceGUID": _get_execution_guid,
    "MachineName": lambda frame: socket.gethostname(),
    "PackageID": _get_package_id,
    "PackageName": _get_package_name,
    "ParentContainerGUID": lambda frame: frame.parent.id if frame.parent else "",
    "ProjectName": lambda frame: frame.package.project.name,
    "RunID": lambda frame: frame.run.id,
    "ScheduledTime": lambda frame: frame.run.scheduled_time,
    "StartTime": lambda frame: frame.run.start_time,
    "TaskID": lambda frame: frame.id,
    "TaskName": lambda frame: frame.display_name,
    "TaskPath": lambda frame: frame.path,
    "TriggerFiles": lambda frame: freeze(list(frame.run.options.trigger_files)),
    "UserName": lambda frame: os.environ.get("USER") or os.environ.get("USERNAME", ""),
}
"""The getter of each variable, by name."""
