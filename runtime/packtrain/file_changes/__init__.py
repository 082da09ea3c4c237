"""Changes to files that take part in a commit. Each can be committed again after a crash."""

from packtrain.file_changes.base import (
    FileChange,
    FileVersion,
    commit_changes,
    get_file_version,
    get_status_version,
    normalize_path,
)
from packtrain.file_changes.moves import Delete, MakeDirectory, Move
from packtrain.file_changes.writes import Append, Merge, Replace

__all__ = [
    "Append",
    "Delete",
    "FileChange",
    "FileVersion",
    "MakeDirectory",
    "Merge",
    "Move",
    "Replace",
    "commit_changes",
    "get_file_version",
    "get_status_version",
    "normalize_path",
]
