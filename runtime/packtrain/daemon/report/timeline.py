"""When each task of one attempt waited and ran, and the critical path through those tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from packtrain import events
from packtrain.engine import Ledger, TaskRecord


@dataclass(slots=True)
class Span:
    """One try of a task, in seconds from the start of the run's attempt."""

    start: float
    end: float = inf
    """Infinity while the try is running."""


@dataclass(slots=True)
class Timing:
    """When a task was `ready` to start, and its `spans`. It waited before and between them."""

    ready: float
    spans: list[Span] = field(default_factory=list)

    @property
    def end(self) -> float:
        """The end of the last span."""
        return self.spans[-1].end


class Timeline:
    """The timings of the tasks in `ledger`, in seconds since the event `started`."""

    def __init__(self, ledger: Ledger, started: events.RunStarted) -> None:
        self.timings = {started.path: Timing(0.0, [Span(0.0)])}
        """The timing of each task that started, by path."""
        self.end_times: dict[str, float] = {}
        """When each task finished or last failed, by path, even if it never started."""
        self.duration = 0.0
        """The time of the last event."""
        self._records = ledger.records
        self._start_time = started.time
        self._container_ready_times = {started.path: 0.0}
        """When each container was ready to start its tasks, by path."""

    def apply_event(self, event: events.Event) -> None:
        """Update the timings with `event`, which must already have been applied to the ledger."""
        path = event.path
        now = max(self.duration, (event.time - self._start_time).total_seconds())
        self.duration = now
        match event:
            case events.TaskStarted():
                self._container_ready_times[path] = now
                if path not in self.timings:
                    self.timings[path] = Timing(self._compute_ready_time(self._records[path], now))
                self.timings[path].spans.append(Span(now))
            case events.ValidationFinished():
                self._container_ready_times[path] = now
            case events.TaskRetrying() if self._records[path].parent is None:
                pass  # no event marks the restart of the root package
            case events.TaskFinished() | events.TaskRetrying() | events.RunFinished():
                self.end_times[path] = now
                timing = self.timings.get(path)
                if timing and timing.end == inf:
                    timing.spans[-1].end = now

    def find_critical_path(self, root: TaskRecord) -> set[str]:
        """Return the paths of `root` and of the descendants that determined its duration."""
        paths: set[str] = set()
        stack = [root]
        while stack:
            record = stack.pop()
            paths.add(record.path)
            stack.extend(self._iterate_critical_children(record))
        return paths

    def _compute_ready_time(self, record: TaskRecord, now: float) -> float:
        if record.parent is None or record.kind in ("pass", "handler", "child"):
            return now
        parent_path = record.parent.path
        predecessor_end_times = (
            self.end_times.get(f"{parent_path}/{name}", 0.0) for name in record.after
        )
        return max(self._container_ready_times.get(parent_path, now), *predecessor_end_times, 0.0)

    def _iterate_critical_children(self, container: TaskRecord) -> Iterator[TaskRecord]:
        """Yield the child that ended last, then its predecessor that ended last, and so on."""
        children = [child for child in container.children.values() if child.path in self.timings]
        children.sort(key=lambda child: self.timings[child.path].end)
        successor: TaskRecord | None = None
        for child in reversed(children):
            if successor is None or self._is_predecessor(child, successor):
                successor = child
                yield child

    def _is_predecessor(self, earlier: TaskRecord, later: TaskRecord) -> bool:
        if later.kind in ("pass", "handler") or earlier.kind == "handler":
            return self.timings[earlier.path].end <= self.timings[later.path].spans[0].start
        return earlier.name in later.after
