"""Files that are part of a task's definition: its SQL file, or its child package.

A deployed project reads them from its frozen copy. The engine reads a SQL file itself and passes
the content to the task, so the recorded digest is that of what ran, under every executor.
"""

import hashlib
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from packtrain.contracts import TaskType
from packtrain.engine.context import FrameLogger
from packtrain.engine.frame import Frame
from packtrain.engine.scope import evaluation
from packtrain.engine.values.variable_cell import Value
from packtrain.model import Project
from packtrain.model.source_files import SQL_SUFFIXES, is_deployable_sql_file

SOURCE_FILE_KEY = "source file"
"""The key of the decision `[path as written, digest]`."""
CHILD_REFERENCE_KEY = "child reference"
"""The key of the decision `[setting, value]`, where the setting is name, file or catalog."""

# File timestamps come from a clock that lags the system clock by up to one kernel tick.
_CLOCK_TICK_SECONDS = 0.004


class _Source(NamedTuple):
    content: bytes
    digest: str | None
    """None for a file that the run generated."""
    warning: str | None = None


async def load_source_file(task: TaskType, frame: Frame) -> TaskType:
    """Return `task` with the content of its source file, and record the digest of that content."""
    raw_path = task.get_source_file()
    if raw_path is None:
        return task
    run, project = frame.run, frame.package.project
    file = run.get_locator(project).locate(raw_path)
    generated_after = run.start_time if _is_validation_delayed(frame) else None
    try:
        source = await run.threads.run(_read_source, project, file, generated_after)
    except OSError:
        return task  # it reads the file itself, and reports the error
    if source.warning:
        FrameLogger(frame).warning(source.warning)
    if source.digest:
        evaluation.record_decision(frame, SOURCE_FILE_KEY, Value([raw_path, source.digest]))
    return await run.threads.run(task.bind_source, file, source.content)


def get_effective_file(project: Project, file: Path) -> Path:
    """Return the copy of `file` in the deployed version of `project`, or else `file`."""
    if project.deployment and (relative_path := _get_relative_path(project, file)):
        frozen_file = project.deployment.frozen_directory / relative_path
        if frozen_file.is_file():
            return frozen_file
    return file


def read_digest(project: Project, file: Path) -> str | None:
    """Return the digest of what `project` would run as `file`, or None if it is unreadable."""
    with suppress(OSError):
        return _compute_digest(get_effective_file(project, file).read_bytes())
    return None


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _get_relative_path(project: Project, file: Path) -> Path | None:
    for candidate in (Path(os.path.normpath(file)), file.resolve()):
        if candidate.is_relative_to(project.folder):
            return candidate.relative_to(project.folder)
    return None


def _is_validation_delayed(frame: Frame | None) -> bool:
    while frame:
        if frame.definition.delay_validation:
            return True
        frame = frame.parent
    return False


def _read_source(project: Project, file: Path, generated_after: datetime | None) -> _Source:
    """Read `file` or its frozen copy. If it changed since `generated_after`, the run wrote it."""
    if generated_after and _has_changed_since(file, generated_after):
        return _Source(file.read_bytes(), None)
    content = get_effective_file(project, file).read_bytes()
    return _Source(content, _compute_digest(content), _get_warning(project, file, content))


def _has_changed_since(file: Path, timestamp: datetime) -> bool:
    with suppress(FileNotFoundError):
        status = file.stat()
        changed_at = status.st_mtime if os.name == "nt" else status.st_ctime
        return changed_at >= timestamp.timestamp() - _CLOCK_TICK_SECONDS
    return False


def _get_warning(project: Project, file: Path, content: bytes) -> str | None:
    """Return a warning if a deployment cannot freeze `file`, or froze it with other `content`."""
    deployment = project.deployment
    if deployment is None:
        return None
    is_being_deployed = deployment.frozen_directory == project.folder
    if is_being_deployed:
        relative_path = _get_relative_path(project, file)
        if relative_path and is_deployable_sql_file(project.folder, relative_path):
            return None
        return (
            f"{file} is not frozen, so an edit takes effect without a deploy; only files in the "
            f"project's directory that end in {', '.join(SQL_SUFFIXES)} are"
        )
    with suppress(OSError):
        if file.read_bytes() != content:
            return (
                f"{file} differs from its copy in version {deployment.version}, which is used; "
                "deploy the edit, or set generated: true if a task or program writes the file"
            )
    return None
