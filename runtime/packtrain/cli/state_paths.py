"""Locates the state file that a command uses."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from packtrain.errors import RefusedError
from packtrain.loading import project_files
from packtrain.runtime import Runtime
from packtrain.runtime.target_selection import get_deployed_name

DEFAULT_STATE_FILE = Path(".packtrain/state.db")
"""Relative to a project's directory."""


def prepare_state_file(target: Path | str) -> Path:
    """Return the default state file of `target`, and create its directory.

    For a deployed project, return the nearest existing state file.
    """
    if get_deployed_name(target) is not None:
        return find_state_file(None, None)
    directory = project_files.get_project_directory(project_files.resolve_target(Path(target)))
    state_file = directory / DEFAULT_STATE_FILE
    with suppress(OSError):  # it exists already, or opening the state file reports the error
        state_file.parent.mkdir(mode=0o700)
        (state_file.parent / ".gitignore").write_text("*\n")
    return state_file


def find_run_and_state_file(
    argument: str | None, state_file: Path | None
) -> tuple[str | None, Path]:
    """Return a run id, or None, and an existing state file. `argument` is an id or a project path.

    The file is `state_file`, or else that project's, or else the nearest to the working directory.
    """
    run_id = argument
    if argument and Path(argument).exists():
        run_id = None
        state_file = (
            state_file or project_files.get_project_directory(Path(argument)) / DEFAULT_STATE_FILE
        )
    state_file = state_file or _find_nearest_state_file()
    if not state_file:
        raise RefusedError(
            "nothing has run here; go to the project's directory, or use --state FILE"
        )
    if not state_file.is_file():
        raise RefusedError(f"there is no state file {state_file}")
    return run_id, state_file


def find_state_file(project_path: str | None, state_file: Path | None) -> Path:
    """Return the existing state file, as `find_run_and_state_file` does."""
    _, state_file = find_run_and_state_file(project_path, state_file)
    return state_file


def find_or_prepare_state_file() -> Path:
    """Return the nearest existing state file, or else the default one of the enclosing project."""
    state_file = _find_nearest_state_file()
    if state_file:
        return state_file
    for directory in (Path.cwd(), *Path.cwd().parents):
        if project_files.find_project_file(directory):
            return prepare_state_file(directory)
    raise RefusedError("there is no project here; go to its directory, or use --state FILE")


def create_loading_runtime(target: str, state_file: Path | None) -> Runtime:
    """Return a runtime for loading `target`, which has a state file only if that is deployed."""
    if get_deployed_name(target) is None:
        return Runtime()
    return Runtime(state=find_state_file(None, state_file))


def format_resume_command(run_id: str, state_file: Path) -> str:
    """Return the command that resumes `run_id`, with `--state` unless that is the default."""
    default_file = os.environ.get("PACKTRAIN_STATE") or _find_nearest_state_file()
    if default_file and Path(default_file).resolve() == state_file.resolve():
        return f"packtrain resume {run_id}"
    return f"packtrain resume {run_id} --state {shlex.quote(str(state_file.resolve()))}"


def _find_nearest_state_file() -> Path | None:
    for directory in (Path.cwd(), *Path.cwd().parents):
        if (directory / DEFAULT_STATE_FILE).is_file():
            return directory / DEFAULT_STATE_FILE
    return None
