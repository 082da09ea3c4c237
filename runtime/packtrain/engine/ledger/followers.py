"""Selection of the finished tasks that are repeated when a predecessor runs again."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from packtrain.engine.ledger.record import TaskRecord

_SEQUENCE_KINDS = ("sequence", "package", "child")


@dataclass(slots=True)
class FollowerPlan:
    """The followers of a task that runs again, grouped by whether they are repeated."""

    repeated: list[TaskRecord] = field(default_factory=list)
    retained: list[TaskRecord] = field(default_factory=list)
    reopened: list[TaskRecord] = field(default_factory=list)
    """Containers that have both repeated and retained tasks."""
    preceding_loads: dict[str, TaskRecord] = field(default_factory=dict)
    """For each repeated or reopened path that follows a retained load, that load."""


def plan_followers(followers: list[TaskRecord]) -> FollowerPlan:
    """Retain the `followers` that cannot be repeated, and the tasks that prepared for those.

    Emptying a staging table must not run again if the load that follows it does not.
    """
    plan = FollowerPlan()
    pending = [followers]
    while pending:
        siblings = sorted(pending.pop(), key=lambda record: record.sequence_number)
        loads: dict[TaskRecord, TaskRecord] = {}
        for record in siblings:
            load = _find_unrepeatable(record)
            if load:
                loads[record] = load
        predecessors = set(_iterate_predecessors(list(loads), siblings))
        loads_by_name: dict[str, TaskRecord] = {}
        for record in siblings:
            preceding_load = next(filter(None, map(loads_by_name.get, record.after)), None)
            load = loads.get(record, preceding_load)
            if load:
                loads_by_name[record.name] = load
            if preceding_load:
                plan.preceding_loads[record.path] = preceding_load
            if record in predecessors:
                plan.retained.append(record)
            elif record not in loads:
                plan.repeated.append(record)
            elif record.kind in _SEQUENCE_KINDS and not (record.on_resume or record.absorbed):
                plan.reopened.append(record)
                pending.append(
                    [child for child in record.children.values() if not child.is_handler]
                )
            else:
                plan.retained.append(record)
    return plan


def _find_unrepeatable(root: TaskRecord) -> TaskRecord | None:
    """Return `root`, or a task in it, if it has finished and must not run again."""
    stack = [root]
    while stack:
        record = stack.pop()
        if record.on_resume == "rerun" or record.is_handler:
            continue
        is_unrepeatable = (
            record.has_added_rows or record.has_consumed_input or record.on_resume == "restore"
        )
        if is_unrepeatable and record.has_durable_success:
            return record
        stack.extend(record.children.values())
    return None


def _iterate_predecessors(
    targets: list[TaskRecord], siblings: list[TaskRecord]
) -> Iterator[TaskRecord]:
    """Yield the finished `siblings` that any of `targets` followed, directly or not."""
    siblings_by_name = {record.name: record for record in siblings}
    while targets:
        for name in targets.pop().after:
            predecessor = siblings_by_name.pop(name, None)
            if predecessor is None:
                continue
            targets.append(predecessor)
            if predecessor.is_done and predecessor.on_resume != "rerun":
                yield predecessor
