"""Errors that prevent an SSIS package from running."""

from typing import NamedTuple

from packtrain.errors import PacktrainError, Problem
from packtrain.model.base.source_location import SourceLocation


class UnsupportedError(PacktrainError):
    """Part of an SSIS file cannot be run with the semantics that it has in SSIS.

    `kind` is a category that is the same for every occurrence, so that `ssis assess` can count it
    across packages. `detail` describes this occurrence, and `location` is its file and line.
    """

    def __init__(self, kind: str, detail: str = "", location: SourceLocation | None = None) -> None:
        super().__init__(f"{kind}: {detail}" if detail else kind)
        self.kind = kind
        self.location = location


class Blocker(NamedTuple):
    """A `problem` that prevents a package from running, with the `kind` of its cause."""

    kind: str
    problem: Problem

    @classmethod
    def from_error(
        cls, error: UnsupportedError, path: str, default_location: SourceLocation
    ) -> Blocker:
        """Convert `error`, raised for the task `path`.

        `default_location` applies if `error` has no location.
        """
        file, line = error.location or default_location
        return cls(error.kind, Problem(message=str(error), path=path, file=file, line=line))
