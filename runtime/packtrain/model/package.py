"""Packages, tasks and containers. They share a module because each can contain the others.

To add a key to every task, add a field to `Task`, or to `Executable` if packages and handlers also
take it.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, Unpack

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    SkipValidation,
    StrictInt,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from packtrain.errors import Problem
from packtrain.expressions.coercion import FrozenDict
from packtrain.model.base.definition import Definition
from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.field_types import Computed, Formula, Frozen
from packtrain.model.base.settings import Settings
from packtrain.model.base.template import Action
from packtrain.model.base.type_keys import TypeKeys
from packtrain.model.declarations import ConnectionDefinition, Parameter, Variable
from packtrain.model.graph_validation import count_raw_tasks, validate_graph
from packtrain.model.key_types import (
    Assignments,
    ComputableText,
    Condition,
    Count,
    Limit,
    Name,
    Parallel,
    Seconds,
    Tree,
    create_mapping_field,
)
from packtrain.model.values.fingerprint import compute_fingerprint

if TYPE_CHECKING:
    from packtrain.model import keywords

MAX_NESTING = 50
MAX_TASKS = 200_000

type SchedulingPolicy = Literal[
    "serial", "execution_number", "classification", "execution_time", "critical_path"
]
type Classification = Literal["large_fact", "large_dimension", "fact", "dimension"]
type Isolation = Literal["read_uncommitted", "read_committed", "repeatable_read", "serializable"]
type HandlerEvent = Literal[
    "error", "task_failed", "warning", "information", "pre_execute", "post_execute"
]


def _validate_tasks(raw_value: Any, handler: Callable[[Any], Any]) -> Any:
    errors = ErrorCollector()
    with errors.capture():
        tasks = handler(raw_value)
    if isinstance(raw_value, dict):
        validate_graph(raw_value, errors)
    errors.raise_if_any()
    return FrozenDict(tasks)


type Tasks = Annotated[Mapping[Name, "Task"], WrapValidator(_validate_tasks)]


def _require_exactly_one(definition: Definition, *keys: str) -> None:
    if sum(getattr(definition, key) is not None for key in keys) != 1:
        raise ValueError(f"expected exactly one of {', '.join(keys)}")


class Constraint(Definition):
    """An edge from `task`, which is satisfied if that ended with `outcome` and `when` is true."""

    short_form = "task"

    task: str
    outcome: Literal["success", "failure", "completion"] = "success"
    when: Formula | None = None
    or_when: Formula | None = None
    """With another outcome, the edge is still satisfied if this is true."""

    if TYPE_CHECKING:

        def __init__(
            self, first: str = ..., /, **keys: Unpack[keywords.ConstraintKeys]
        ) -> None: ...


class Container(Definition):
    """A graph of named tasks, whose edges are each task's `after`."""

    short_form = "tasks"

    tasks: Tasks = create_mapping_field()

    @cached_property
    def successors(self) -> Mapping[str, list[tuple[str, Constraint]]]:
        """The outgoing edges of each task, as pairs of the successor's name and the constraint."""
        edges: dict[str, list[tuple[str, Constraint]]] = {}
        for name, task in self.tasks.items():
            for constraint in task.after:
                edges.setdefault(constraint.task, []).append((name, constraint))
        return edges

    @cached_property
    def topological_order(self) -> tuple[str, ...]:
        """The task names in topological order, with ties in definition order."""
        names = list(self.tasks)
        indices = {name: index for index, name in enumerate(names)}
        predecessor_counts = {name: len(task.after) for name, task in self.tasks.items()}
        ready = [indices[name] for name in names if not predecessor_counts[name]]
        order = []
        while ready:
            name = names[heappop(ready)]
            order.append(name)
            for successor, _ in self.successors.get(name, ()):
                predecessor_counts[successor] -= 1
                if not predecessor_counts[successor]:
                    heappush(ready, indices[successor])
        return tuple(order)


class Executable(Definition):
    """The keys that tasks, packages and handlers have in common."""

    id: str | None = None
    display_name: str | None = None
    """`System::` variables report this and `id` instead of its name and a generated GUID."""
    variables: Annotated[Mapping[str, Variable], Frozen] = create_mapping_field()
    handlers: Annotated[Mapping[HandlerEvent, Handler], Frozen] = create_mapping_field()
    disabled: Condition = False
    delay_validation: bool = False
    transaction: Literal["required", "supported", "not_supported"] = "supported"
    isolation: Isolation | None = None
    retries: Count = 0
    retry_wait: Seconds = 0.0
    timeout: Seconds | None = None
    max_errors: Count = 1
    logging: Literal["inherit", "enabled", "disabled"] = "inherit"

    def _iter_containers(self) -> Iterator[Container]:
        yield from self.handlers.values()

    def _has_expressions(self) -> bool:
        return any(isinstance(value, Computed) for value in vars(self).values())

    @cached_property
    def is_static(self) -> bool:
        """True if it has no expression, variable or handler outside its action or its tasks."""
        return not (self.variables or self.handlers or self._has_expressions())

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The number of tasks inside it, and the nesting depth of its containers."""
        task_count = 0
        depth = 0
        for container in self._iter_containers():
            sizes = [task.extent for task in container.tasks.values()]
            if isinstance(container, Handler) and container is not self:
                sizes += [handler.extent for handler in container.handlers.values()]
            task_count += len(container.tasks) + sum(inner_count for inner_count, _ in sizes)
            depth = max(depth, 1 + max((inner_depth for _, inner_depth in sizes), default=0))
        return task_count, depth


class Handler(Container, Executable):
    """Tasks that run on an event. With `propagate: false`, outer handlers do not receive it."""

    propagate: bool = True

    if TYPE_CHECKING:

        def __init__(
            self, first: keywords.Tasks = ..., /, **keys: Unpack[keywords.HandlerKeys]
        ) -> None: ...

    def _iter_containers(self) -> Iterator[Container]:
        yield from (self, *super()._iter_containers())


class Sequence(Container):
    """Groups tasks."""

    if TYPE_CHECKING:

        def __init__(
            self, first: keywords.Tasks = ..., /, **keys: Unpack[keywords.SequenceKeys]
        ) -> None: ...


class For(Container):
    """Runs its tasks repeatedly, as long as `while` is true."""

    init: Assignments = create_mapping_field()
    while_: Formula
    step: Assignments = create_mapping_field()

    if TYPE_CHECKING:

        def __init__(
            self, first: keywords.Tasks = ..., /, **keys: Unpack[keywords.ForKeys]
        ) -> None: ...


def _to_variable_reference(name: Any) -> Any:
    if isinstance(name, str) and not name.startswith("@"):
        return f"@[{name}]"
    return name


class Foreach(Container):
    """Runs its tasks once for each file, item or row."""

    files: ComputableText | None = None
    items: Tree = None
    rows: Annotated[Formula | None, BeforeValidator(_to_variable_reference)] = None
    as_: str | tuple[str, ...] | Mapping[str, StrictInt | str] = "item"
    into: Annotated[Mapping[str, StrictInt | str], Frozen] = create_mapping_field()
    parallel: Parallel = False
    if_empty: Literal["warn", "fail", "ignore"] = "warn"

    if TYPE_CHECKING:

        def __init__(
            self, first: keywords.Tasks = ..., /, **keys: Unpack[keywords.ForeachKeys]
        ) -> None: ...

    @model_validator(mode="after")
    def _validate_item_source(self) -> Self:
        _require_exactly_one(self, "files", "items", "rows")
        if self.into and self.parallel is not False:
            raise ValueError("parallel passes cannot share the variables of 'into'; use 'as'")
        return self


class Child(Definition):
    """Runs another package: by `name` in this project, by `file`, or from the `catalog`."""

    short_form = "name"

    name: ComputableText | None = None
    file: ComputableText | None = None
    catalog: ComputableText | None = None
    package: Package | None = Field(None, repr=False)
    parameters: Annotated[Mapping[str, Tree], Frozen] = create_mapping_field()
    password: ComputableText | None = None
    executor: str = "coroutine"

    if TYPE_CHECKING:

        def __init__(
            self,
            first: Package | keywords.Text | keywords.Deferred = ...,
            /,
            **keys: Unpack[keywords.ChildKeys],
        ) -> None: ...

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        keys = super()._expand(raw_value)
        if isinstance(keys.get("name"), Package):
            keys["package"] = keys.pop("name")
        return keys

    @model_validator(mode="after")
    def _validate_package_source(self) -> Self:
        if self.package is None:
            _require_exactly_one(self, "name", "file", "catalog")
        return self


BUILT_IN_TASK_TYPES: Mapping[str, type[Definition]] = {
    "sequence": Sequence,
    "for": For,
    "foreach": Foreach,
    "package": Child,
}
_KINDS_BY_CLASS = {definition: kind for kind, definition in BUILT_IN_TASK_TYPES.items()}


class _RawAction(NamedTuple):
    """A task's keys that are not `Task` fields, and its action if Python passed an object."""

    keys: dict[str, Any]
    instance: Any


def _validate_action(raw_action: _RawAction, info: ValidationInfo) -> Any:
    """Build a task's action. Without `task_types`, as in Python, the type is looked up later."""
    task_types: Mapping[str, type[Settings]] | None = (info.context or {}).get("task_types")
    keys = {"for" if key == "for_" else key: value for key, value in raw_action.keys.items()}
    errors = ErrorCollector()
    type_keys = TypeKeys(BUILT_IN_TASK_TYPES, task_types, Task.get_public_keys)
    if raw_action.instance is not None:
        type_keys.reject_keys(keys, errors)
        action = _create_action_from_object(raw_action.instance)
    elif kind := type_keys.find_type_key(keys, errors):
        with errors.capture(kind):
            action = _create_action_from_key(kind, keys[kind], task_types, info.context)
    errors.raise_if_any()
    return action


def _create_action_from_key(
    kind: str, settings: Any, task_types: Mapping[str, type[Settings]] | None, context: Any
) -> Any:
    if kind in BUILT_IN_TASK_TYPES:
        return BUILT_IN_TASK_TYPES[kind].model_validate(settings, context=context)
    action = Action(kind, settings)
    if task_types is not None:
        action.get_template(task_types[kind])
    return action


def _create_action_from_object(instance: Any) -> Any:
    if isinstance(instance, Action | Sequence | For | Foreach | Child):
        return instance
    if isinstance(instance, Package):
        return Child.model_validate(instance)
    if isinstance(instance, Settings):
        return Action(type(instance).__name__.lower(), instance, type(instance))
    if not callable(instance):
        raise ValueError(
            "expected a mapping with a type key such as 'sql' or, in Python, an action"
        )
    return Action("python", instance)


class Task(Executable):
    """One node of a graph: an action, and the rules for when and how it runs."""

    short_form: ClassVar[str | None] = "action"

    action: Annotated[
        Action | Sequence | For | Foreach | Child, PlainValidator(_validate_action)
    ] = Field(repr=False)
    after: Annotated[
        tuple[Constraint, ...],
        BeforeValidator(
            lambda after: after if isinstance(after, list | tuple) else [after],
            json_schema_input_type=list[Constraint] | Constraint,
        ),
    ] = ()
    join: Literal["all", "any"] = "all"
    allow_failure: bool = False
    on_resume: Literal["rerun", "restore"] | None = None
    fail_package_on_failure: bool = False
    fail_parent_on_failure: bool = False
    classification: Classification | None = None
    pool: str | None = None

    if TYPE_CHECKING:

        def __init__(
            self, first: keywords.Action = ..., /, **keys: Unpack[keywords.TaskKeys]
        ) -> None: ...

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        keys = super()._expand(raw_value)
        fields = cls.__pydantic_fields__
        # An empty type key, such as `sequence:`, still names the type.
        source = raw_value if isinstance(raw_value, dict) else keys
        action_keys = {key: value for key, value in source.items() if key not in fields}
        common_keys = {key: value for key, value in keys.items() if key in fields}
        return common_keys | {"action": _RawAction(action_keys, keys.get("action"))}

    @cached_property
    def fingerprint(self) -> int:
        """A checksum of the action, with which a resume detects an edit."""
        return compute_fingerprint(self.action)

    def _has_expressions(self) -> bool:
        return super()._has_expressions() or any(edge.when or edge.or_when for edge in self.after)

    @cached_property
    def kind(self) -> str:
        """The type key, such as `sql` or `foreach`."""
        if isinstance(self.action, Action):
            return self.action.kind
        return _KINDS_BY_CLASS[type(self.action)]

    def _iter_containers(self) -> Iterator[Container]:
        yield from super()._iter_containers()
        if isinstance(self.action, Container):
            yield self.action


class Checkpoint(Definition):
    """Whether a package restores from, and saves to, the checkpoint `file`."""

    usage: Literal["never", "if_exists", "always"] = "never"
    file: ComputableText | None = None
    save: bool = True

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[keywords.CheckpointKeys]) -> None: ...


def _validate_task_count(count: int) -> None:
    if count > MAX_TASKS:
        raise ValueError(f"a package holds at most {MAX_TASKS:,} tasks, not {count:,}")


class Package(Container, Executable):
    """A graph of tasks, with its parameters and variables."""

    short_form = "name"

    name: Name
    parameters: Annotated[Mapping[str, Parameter], Frozen] = create_mapping_field()
    connections: Annotated[Mapping[str, ConnectionDefinition], Frozen] = create_mapping_field()
    checkpoint: Checkpoint | None = None
    max_parallel: Limit | None = None
    order: SchedulingPolicy = "execution_number"
    warnings: SkipValidation[tuple[Problem, ...]] = Field((), repr=False)
    """Problems from the reader of another format, which validation reports."""

    if TYPE_CHECKING:

        def __init__(self, first: str = ..., /, **keys: Unpack[keywords.PackageKeys]) -> None: ...

    def _iter_containers(self) -> Iterator[Container]:
        yield from (self, *super()._iter_containers())

    @classmethod
    def _expand(cls, raw_value: Any) -> Any:
        _validate_task_count(count_raw_tasks(raw_value))
        return super()._expand(raw_value)

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        count, depth = self.extent
        _validate_task_count(count)
        if depth - 1 > MAX_NESTING:
            raise ValueError(f"containers nest at most {MAX_NESTING} deep, not {depth - 1}")
        return self
