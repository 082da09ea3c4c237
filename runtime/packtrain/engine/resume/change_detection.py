"""Detection of finished tasks that were edited or removed before a resume."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from packtrain.engine.frame import Run
from packtrain.engine.ledger.record import TaskRecord, get_static_path
from packtrain.engine.ledger.run_ledger import FILES_KEY, ITEMS_KEY
from packtrain.engine.ledger.task_paths import matches_task_key
from packtrain.engine.planning.child_loader import load_child
from packtrain.engine.planning.source_files import (
    CHILD_REFERENCE_KEY,
    SOURCE_FILE_KEY,
    get_effective_file,
    read_digest,
)
from packtrain.engine.planning.task_index import walk_tasks
from packtrain.errors import PacktrainError
from packtrain.model import Child, Project, Task
from packtrain.model.graph_validation import HANDLER_PREFIX


@dataclass
class _Definition:
    """The current definition of a package that the run called."""

    project: Project
    tasks: dict[str, Task]
    """By static path."""
    task_names: dict[str, set[str]] = field(default_factory=dict)
    """By the static path of their container."""

    def __post_init__(self) -> None:
        for path in self.tasks:
            container_path, _, name = path.rpartition("/")
            self.task_names.setdefault(container_path, set()).add(name)


async def find_changed_tasks(run: Run, tasks: dict[str, Task]) -> list[str]:
    """Return the static paths of the finished tasks whose definition or source file changed.

    `tasks` holds the top package's tasks by static path. Children are loaded as the run called
    them. A task that is unfinished in any pass of a loop may be edited, since that fixes it.
    """
    definitions = await _load_definitions(run, tasks)
    changed_paths = [
        *await run.threads.run(list, _find_edited_tasks(run, definitions)),
        *await _find_edited_source_files(run, definitions),
        *_find_extended_children(definitions),
    ]
    return list(dict.fromkeys(changed_paths))


async def _load_definitions(run: Run, tasks: dict[str, Task]) -> dict[TaskRecord, _Definition]:
    """Map each record to its package. Omit handlers, and children that cannot be loaded."""
    definitions: dict[TaskRecord, _Definition] = {}
    cache: dict[tuple[str, int], _Definition] = {}
    for number, record in enumerate(run.ledger.records[run.root.path].walk(), 1):
        await run.yield_periodically(number)
        if record.parent is None:
            definitions[record] = _Definition(run.root.package.project, tasks)
            continue
        parent_definition = definitions.get(record.parent)
        if parent_definition is None or f"/{HANDLER_PREFIX}" in record.path:
            continue
        if record.kind != "child":
            definitions[record] = parent_definition
            continue
        child = await _get_called_child(run, record.parent, parent_definition)
        loaded = child and await load_child(run.library, parent_definition.project, child)
        if loaded and loaded[1].name == record.name:
            project, package = loaded
            path = get_static_path(record.path)
            if (path, id(package)) not in cache:
                cache[path, id(package)] = _Definition(project, dict(walk_tasks(path, package)))
            definitions[record] = cache[path, id(package)]
    return definitions


async def _get_called_child(run: Run, caller: TaskRecord, definition: _Definition) -> Child | None:
    """Return the action of `caller`, with its expression evaluated and its file located."""
    task = definition.tasks.get(get_static_path(caller.path))
    if task is None or not isinstance(task.action, Child):
        return None
    child = task.action
    reference = _get_decision(run, caller, CHILD_REFERENCE_KEY)
    if reference:
        setting, value = reference
        child = child.model_copy(update={setting: value})
    if isinstance(child.file, str):
        file = _locate_file(run, definition.project, child.file)
        if file is None:
            return None
        file = await run.threads.run(get_effective_file, definition.project, file)
        child = child.model_copy(update={"file": str(file)})
    return child


def _find_edited_tasks(run: Run, definitions: dict[TaskRecord, _Definition]) -> Iterator[str]:
    records = [record for record in definitions if record.fingerprint is not None]
    unfinished_paths = {get_static_path(record.path) for record in records if not _is_final(record)}
    for record in filter(_is_final, records):
        path = get_static_path(record.path)
        definition = definitions[record]
        if path in unfinished_paths:
            continue
        task = definition.tasks.get(path)
        if task is None:
            if path.rpartition("/")[0] in definition.task_names:
                yield path
        elif task.fingerprint != record.fingerprint and not _is_replaced(run, path):
            yield path


async def _find_edited_source_files(
    run: Run, definitions: dict[TaskRecord, _Definition]
) -> list[str]:
    """Return the static paths of finished tasks whose source file has another digest.

    A missing file, such as one that the run archived, does not count as edited.
    """
    finished: defaultdict[Path, list[tuple[str, str]]] = defaultdict(list)
    unfinished: set[tuple[str, Path]] = set()
    projects: dict[Path, Project] = {}
    for number, (record, definition) in enumerate(definitions.items(), 1):
        await run.yield_periodically(number)
        decision = _get_decision(run, record, SOURCE_FILE_KEY)
        file = decision and _locate_file(run, definition.project, decision[0])
        if not decision or not file:
            continue
        projects[file] = definition.project
        if record.status == "succeeded":
            finished[file].append((get_static_path(record.path), decision[1]))
        elif not record.is_done:
            unfinished.add((get_static_path(record.path), file))
    changed_paths = []
    for file, uses in finished.items():
        digests = {digest for _, digest in uses}
        if len(digests) > 1:  # the run rewrites the file, or an earlier resume accepted the edit
            continue
        current_digest = await run.threads.run(read_digest, projects[file], file)
        if current_digest is None or current_digest in digests:
            continue
        for path, _ in uses:
            if (path, file) not in unfinished and not _is_replaced(run, path):
                changed_paths.append(path)
    return changed_paths


def _find_extended_children(definitions: dict[TaskRecord, _Definition]) -> Iterator[str]:
    """Yield the finished children that have gained a task, which would never run."""
    for record, definition in definitions.items():
        if record.kind == "child" and record.status == "succeeded":
            path = get_static_path(record.path)
            recorded_names = {child.name for child in record.children.values()}
            if definition.task_names.get(path, set()) - recorded_names:
                yield path


def _get_decision(run: Run, record: TaskRecord, key: str) -> list[str] | None:
    decision: list[str] | None = run.restore_value(record.decisions.get(key)).content
    return decision


def _locate_file(run: Run, project: Project, raw_path: str) -> Path | None:
    with suppress(PacktrainError):
        return run.get_locator(project).locate(raw_path)
    return None


def _is_replaced(run: Run, path: str) -> bool:
    return any(matches_task_key(path, key) for key in run.replacements)


def _is_final(record: TaskRecord) -> bool:
    """Return whether `record` succeeded, or is a loop whose list is fixed by finished work."""
    has_list = FILES_KEY in record.decisions or ITEMS_KEY in record.decisions
    if record.status == "succeeded":
        return True
    return has_list and any(descendant.is_done for descendant in record.walk())
