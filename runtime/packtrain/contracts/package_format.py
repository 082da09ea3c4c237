"""The interface of format plugins, which read packages from files other than YAML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from packtrain.model import Package, Project


class Reading(NamedTuple):
    """A run's options for reading its files."""

    map_paths: Mapping[str, str]
    options: Mapping[str, Any]
    """The run's `format_options`."""
    is_target: bool
    """False for a child's file."""


class Format(Protocol):
    """Reads one file type. It is registered under the file's extension, such as `dtsx`.

    For a project file it returns no package, and `Project.source` contains all the packages.
    """

    def __call__(self, file: Path, reading: Reading, /) -> tuple[Project, Package | None]: ...
