"""The ledger's record of one frame, and the paths that key such records."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packtrain.engine.ledger.write_history import SavedWrite
from packtrain.events import NO_COUNTS, Failure, TaskStatus, WaitStarted
from packtrain.model.graph_validation import HANDLER_PREFIX

UNFINISHED_STATUSES = ("cancelled", "not_run")
"""The statuses of a frame that was stopped before it could succeed or fail."""


def get_static_path(path: str) -> str:
    """Return `path` without its loop pass numbers, which is the same in every run."""
    if "[" not in path:
        return path
    return re.sub(r"\[\d+\]", "", path)


def is_within(path: str, ancestor: str) -> bool:
    """Return whether the task path `path` is `ancestor` or a descendant of it."""
    return path.startswith(ancestor) and path[len(ancestor) : len(ancestor) + 1] in ("", "/", "[")


@dataclass(slots=True, eq=False)
class TaskRecord:
    """The recorded state of one task, loop pass, handler or child package."""

    path: str
    parent: TaskRecord | None = field(repr=False)
    kind: str = ""
    status: TaskStatus | None = None
    duration: float = 0.0
    counts: Mapping[str, int] = NO_COUNTS
    attempts: int = 0
    error: Failure | None = None
    absorbed: bool = False
    restored: bool = False
    counted_up_to: str | None = None
    fingerprint: int | None = None
    after: tuple[str, ...] = ()
    sequence_number: int = 0
    """The ordinal of its last start, finish or commit among those of the run."""
    children: dict[str, TaskRecord] = field(default_factory=dict, repr=False)
    decisions: dict[str, Any] = field(default_factory=dict, repr=False)
    saved_writes: tuple[SavedWrite, ...] | list[SavedWrite] = field(default=(), repr=False)
    tolerated: Sequence[Failure] = ()
    redo_only: frozenset[tuple[str, str]] = frozenset()
    """The variables that a finished task runs again to recompute. Its other work is rolled back."""
    on_resume: str | None = None
    has_written: bool = False
    has_added_rows: bool = False
    has_consumed_input: bool = False
    """It could not get its input again: a signal, a decision, or a file that the run removed."""
    last_wait: WaitStarted | None = field(default=None, repr=False)
    """Its wait, until it has succeeded or failed with that wait's outcome."""
    loaded_tables: Sequence[str] = ()
    setting_changes: Any = field(default=None, repr=False)
    is_rolled_back: bool = False
    is_retained: bool = False
    """It stays finished, although a task that it followed runs again."""

    @property
    def name(self) -> str:
        if self.parent is None:
            return self.path
        return self.path[len(self.parent.path) :].lstrip("/")

    @property
    def is_done(self) -> bool:
        """True if a resume or retry restores this record instead of running it."""
        return self.status in ("succeeded", "disabled") or self.is_final_failure

    @property
    def is_final_failure(self) -> bool:
        return self.status == "failed" and self.absorbed

    @property
    def is_handler(self) -> bool:
        return self.name.startswith(HANDLER_PREFIX)

    @property
    def has_durable_success(self) -> bool:
        return self.status == "succeeded" and not self.is_rolled_back

    def walk(self, *, enter_final_failures: bool = True) -> Iterator[TaskRecord]:
        """Yield this record and its descendants in preorder.

        Unless `enter_final_failures` is true, omit the descendants of each absorbed failure.
        """
        stack = [self]
        while stack:
            record = stack.pop()
            yield record
            if enter_final_failures or not record.is_final_failure:
                stack.extend(reversed(record.children.values()))
