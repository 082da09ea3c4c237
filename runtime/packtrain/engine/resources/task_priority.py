"""The priorities by which ready tasks get slots under each `order`. The lowest is first."""

from collections.abc import Mapping

from packtrain.model import Container
from packtrain.model.package import SchedulingPolicy

_CLASS_PRIORITIES = frozendict(large_fact=-4.0, large_dimension=-3.0, fact=-2.0, dimension=-1.0)
# Above zero, so that the longest chain of tasks is first even without a history.
_DEFAULT_DURATION = 0.001


def compute_priorities(
    order: SchedulingPolicy,
    container: Container,
    path: str,
    container_priority: float,
    durations: Mapping[str, float],
) -> Mapping[str, float]:
    """Return priorities by name for the tasks of `container`, whose static path is `path`.

    `durations` are seconds by static path. A task that is omitted gets `container_priority`.
    """
    match order:
        case "classification":
            return {
                name: _CLASS_PRIORITIES[task.classification]
                for name, task in container.tasks.items()
                if task.classification
            }
        case "execution_time":
            return {name: -durations.get(f"{path}/{name}", 0.0) for name in container.tasks}
        case "critical_path":
            return _compute_critical_paths(container, path, container_priority, durations)
    return {}


def _compute_critical_paths(
    container: Container, path: str, container_priority: float, durations: Mapping[str, float]
) -> dict[str, float]:
    """A task's priority is the negated duration of the longest chain from it to the run's end."""
    remaining_seconds: dict[str, float] = {}
    for name in reversed(container.topological_order):
        edges = container.successors.get(name, ())
        longest_chain = max((remaining_seconds[successor] for successor, _ in edges), default=0.0)
        remaining_seconds[name] = durations.get(f"{path}/{name}", _DEFAULT_DURATION) + longest_chain
    after_container = max(0.0, -container_priority - durations.get(path, _DEFAULT_DURATION))
    return {name: -(seconds + after_container) for name, seconds in remaining_seconds.items()}
