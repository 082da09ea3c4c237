"""The traversal that checks a package's definitions, in `ValidationFrame`s, and runs nothing."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from packtrain.concurrency import flatten_exception_group
from packtrain.contracts import Executor, TaskType
from packtrain.engine.attempt import PropagatedEvent
from packtrain.engine.cancellation import FrameStopped
from packtrain.engine.coordination.pools import get_pool_size
from packtrain.engine.failures import must_propagate
from packtrain.engine.frame import Frame
from packtrain.engine.planning import child_frames
from packtrain.engine.planning.file_listing import split_pattern
from packtrain.engine.planning.foreach_items import get_variable_names
from packtrain.engine.planning.frame_factory import (
    PROPAGATE_VARIABLE,
    create_handler_frame,
    create_task_frame,
)
from packtrain.engine.planning.source_files import load_source_file
from packtrain.engine.planning.task_loader import find_loaded_template, load_template, run_phase
from packtrain.engine.scope import evaluation, variables
from packtrain.engine.scope.connections import wrap_connection_errors
from packtrain.engine.scope.name_resolution import evaluate_inline, get_result_type
from packtrain.engine.validation.context import (
    ValidationContext,
    probe_server,
    require_online,
    resolve_for_validation,
)
from packtrain.engine.validation.frame import ValidationFrame
from packtrain.engine.validation.problems import create_problem, is_unresolved
from packtrain.engine.validation.unreachable_edges import find_unreachable_edges
from packtrain.engine.values.variable_cell import Value, VariableCell
from packtrain.errors import DefinitionError, ExpressionError, Problem, UnresolvedValueError
from packtrain.expressions import Expr, Family, types
from packtrain.model import Action, Child, Computed, Container, For, Foreach, Handler, Package, Task
from packtrain.model.base.field_types import Deferred
from packtrain.model.base.source_location import SourceLocation
from packtrain.model.base.template import iter_deferred
from packtrain.model.package import HandlerEvent


class Validator:
    """Collects the `problems` of packages. Only `at_design_time` does it descend into children."""

    def __init__(self, *, at_design_time: bool = False) -> None:
        self.problems: list[Problem] = []
        self.definition_problems: list[Problem] = []
        """Those of files that could not be loaded."""
        self._visited_packages: list[Package] = []
        self._checked_executor_ids: set[int] = set()
        self._at_design_time = at_design_time

    async def check_package(self, frame: Frame) -> None:
        """Check the package of `frame`, whose variables must be declared already."""
        package = frame.package.definition
        self._visited_packages.append(package)
        self.problems += package.warnings
        await self.check_edges(frame)
        if await _needs_no_check(frame, package):
            return
        scope = ValidationFrame.create_scope(frame)
        scope.begin_unit_of_work()
        for name, definition in package.connections.items():
            await self.check_connection(scope, name, definition.place)
        await self._check_common_settings(frame, scope)
        await self._check_tasks(scope, package)

    async def check_edges(self, frame: Frame) -> None:
        """Report the unreachable success edges in the package of `frame`, unless it is resumed."""
        record = frame.run.ledger.records.get(frame.path)
        if record and record.children:
            return
        package = frame.package.definition
        self.problems += await find_unreachable_edges(frame.run, package, frame.path)

    async def check_connection(self, frame: Frame, name: str, location: SourceLocation) -> None:
        """Check the connection `name`, which is defined at `location`."""
        with self.collect_problems(frame, location):
            resolved = await resolve_for_validation(frame, name)
            with probe_server(frame, resolved), wrap_connection_errors(frame, resolved):
                await resolved.connection.check(resolved.directory)

    def has_visited(self, package: Package) -> bool:
        """Return whether `package` was checked, or a job's copy of it, which shares its tasks."""
        return any(package.tasks is visited.tasks for visited in self._visited_packages)

    @contextmanager
    def collect_problems(
        self, frame: Frame, location: SourceLocation | None = None
    ) -> Iterator[None]:
        """Suppress the block's errors, and record them as problems of `frame` at `location`."""
        try:
            yield
        except DefinitionError as error:
            self.definition_problems += error.problems
            for problem in error.problems:
                message = f"{problem.path}: {problem.message}" if problem.path else problem.message
                self.problems.append(replace(problem, path=frame.path, message=message))
        except BaseException as group:
            for leaf in flatten_exception_group(group):
                if isinstance(leaf, FrameStopped) or must_propagate(leaf):
                    raise
                if not is_unresolved(leaf):
                    problem = create_problem(frame, leaf, location or frame.definition.place)
                    self.problems.append(problem)

    async def _check_tasks(self, parent: Frame, container: Container) -> bool:
        """Return whether a task of `container` delays the validation of its successors."""
        delaying_names: set[str] = set()
        for number, name in enumerate(container.topological_order, 1):
            await parent.run.yield_periodically(number, interval=8)  # a check may be slow
            task = container.tasks[name]
            if delaying_names and any(edge.task in delaying_names for edge in task.after):
                delaying_names.add(name)
            elif not _is_trivially_valid(parent, task):
                frame = create_task_frame(parent, name, task, 0)
                if await self._check_task(parent, frame):
                    delaying_names.add(name)
        return bool(delaying_names)

    async def _check_task(self, parent: Frame, frame: Frame) -> bool:
        """Return whether the task of `frame` delays the validation of its successors."""
        task = frame.definition
        assert isinstance(task, Task)
        if frame.run.ledger.get_finished_record(frame.path):
            return False
        for constraint in task.after:
            self._check_condition(parent, constraint.when, frame)
            self._check_condition(parent, constraint.or_when, frame)
        if task.disabled is True:
            return False
        if task.pool:
            with self.collect_problems(frame):
                get_pool_size(frame, task.pool)
        has_delaying_task = False
        frame.begin_unit_of_work()
        if not task.delay_validation:
            try:
                with self.collect_problems(frame):
                    await variables.declare_variables(frame)
                    if not self._is_disabled(frame):
                        await self._check_common_settings(frame, frame)
                        has_delaying_task = await self._check_action(frame, task)
            finally:
                await self._close_frame(frame)
        return has_delaying_task or await _delays_successors(frame, task)

    async def _close_frame(self, frame: Frame) -> None:
        """Release what the check of `frame` acquired, and report the warnings that it logged."""
        is_stopped = frame.cancellation.is_stopped or frame.running_frame.cancellation.is_stopped
        await frame.resources.release_leases(reusable=not is_stopped)
        if frame.unit_of_work.changes or frame.unit_of_work.files:
            await frame.unit_of_work.roll_back()
        file, line = frame.definition.place
        for warning in frame.attempt.log_events:
            problem = Problem(
                message=warning.message, path=frame.path, file=file, line=line, severity="warning"
            )
            self.problems.append(problem)

    def _is_disabled(self, frame: Frame) -> bool:
        disabled = frame.definition.disabled
        if isinstance(disabled, Computed):
            self._check_condition(frame, disabled.formula, frame)
            with suppress(UnresolvedValueError, ExpressionError):
                return evaluate_inline(frame, disabled.formula).content is True
        return False

    async def _check_common_settings(self, owner: Frame, scope: Frame) -> None:
        """Check the computed variables, limits and handlers of `owner`, in the frame `scope`."""
        definition = owner.definition
        for declaration in definition.variables.values():
            self._check_types(scope, declaration.expr, declaration.place)
        limits = (
            definition.retries,
            definition.retry_wait,
            definition.timeout,
            definition.max_errors,
        )
        for limit in limits:
            if isinstance(limit, Computed):
                self._check_types(scope, limit.formula, definition.place)
        for event, handler in definition.handlers.items():
            if handler.disabled is not True and not handler.delay_validation:
                await self._check_handler(scope, event, handler)

    async def _check_handler(self, owner: Frame, event: HandlerEvent, handler: Handler) -> None:
        frame = create_handler_frame(handler, owner, PropagatedEvent(event, owner), owner)
        for name, cell in frame.variables.items():
            cell.is_known = name == PROPAGATE_VARIABLE  # the others describe the actual event
        frame.begin_unit_of_work()
        if event in ("error", "task_failed") and not frame.owns_transaction:
            frame.leave_transaction()  # these handlers run after the rollback
        with self.collect_problems(frame):
            await variables.declare_variables(frame)
            await self._check_common_settings(frame, frame)
            await self._check_tasks(frame, handler)

    async def _check_action(self, frame: Frame, task: Task) -> bool:
        """Return whether `task` is a container with a task that delays its successors."""
        action = task.action
        match action:
            case Action():
                template = await load_template(frame, action)
                settings = await evaluation.instantiate_template(frame, template)
                if settings.needs_check:
                    await _check_with_timeout(frame, await load_source_file(settings, frame))
                return False
            case Child():
                await self._check_child(frame, action)
                return False
            case For() | Foreach() if frame.path in frame.run.ledger.records:
                return False  # a resumed loop was validated before it started
            case For():
                self._check_condition(frame, action.while_, frame)
                for name, formula in (*action.init.items(), *action.step.items()):
                    self._check_loop_variable(frame, name, formula)
            case Foreach():
                await self._check_foreach(frame, action)
        return await self._check_tasks(frame, action)

    async def _check_foreach(self, frame: Frame, loop: Foreach) -> None:
        self._check_types(frame, [loop.items, loop.rows])
        item_type = None
        if loop.files is not None:
            item_type = types.STRING
            with self.collect_problems(frame):
                pattern = await evaluation.evaluate_setting(frame, loop.files)
                split_pattern(frame.run.get_locator(frame.package.project), pattern)
        for name in get_variable_names(loop):
            cell = VariableCell(name, Value(None), item_type, frame.path, is_known=False)
            frame.variables[name] = cell
        for name in loop.into:
            self._check_loop_variable(frame, name)

    def _check_loop_variable(self, loop: Frame, name: str, formula: Deferred | None = None) -> None:
        """Check that `loop` can set the variable `name`, whose value is unknown inside it."""
        with self.collect_problems(loop):
            variables.check_assignment(loop, name, formula)
            cell = variables.get_writable_cell(loop, name)
            loop.variables[name] = replace(cell, is_known=False)

    async def _check_child(self, frame: Frame, child: Child) -> None:
        """Check the call of `child`. In a run, it gets its own first pass when it is called."""
        executor = await self._check_executor(frame, child)
        references = (child.name, child.file, child.catalog)
        formulas = [value.formula for value in references if isinstance(value, Computed)]
        if formulas:
            self._check_types(frame, [*formulas, *child.parameters.values()])
            return
        child_frame = await child_frames.create_child_package_frame(child, frame)
        if executor:
            child_frames.check_transaction(child, executor, child_frame)
        if self._at_design_time and not self.has_visited(child_frame.package.definition):
            child_frame.begin_unit_of_work()
            await variables.declare_variables(child_frame)
            await self.check_package(child_frame)

    async def _check_executor(self, frame: Frame, child: Child) -> Executor | None:
        if child.executor == child_frames.IN_PROCESS_EXECUTOR:
            return None
        executor = None
        with self.collect_problems(frame):
            executor = await child_frames.load_executor(child, frame)
            require_online(frame)
            # Each is checked once, since an unreachable cluster fails only after a timeout.
            if id(executor) not in self._checked_executor_ids:
                self._checked_executor_ids.add(id(executor))
                await executor.check(ValidationContext(frame))
        return executor

    def _check_types(self, frame: Frame, tree: Any, location: SourceLocation | None = None) -> None:
        for formula in iter_deferred(tree):
            if isinstance(formula, Expr):
                with self.collect_problems(frame, location):
                    get_result_type(frame, formula)

    def _check_condition(self, scope: Frame, formula: Any, reported_frame: Frame) -> None:
        if not isinstance(formula, Expr):
            return
        with self.collect_problems(reported_frame):
            result_type = get_result_type(scope, formula)
            if result_type and result_type.family not in (Family.BOOLEAN, Family.OBJECT):
                raise ExpressionError(
                    f"a condition must be true or false, not {result_type} (in {formula.text})"
                )


async def _needs_no_check(frame: Frame, package: Package) -> bool:
    """This saves the validation frames of a child package that is called many times."""
    if not package.is_static or package.connections:
        return False
    for number, task in enumerate(package.tasks.values(), 1):
        if not _is_trivially_valid(frame, task):
            return False
        await frame.run.yield_periodically(number)
    return True


def _is_trivially_valid(parent: Frame, task: Task) -> bool:
    """Return whether `task` has validated constant settings, no check, and delays nothing."""
    action = task.action
    if not task.is_static or task.pool or not isinstance(action, Action):
        return False
    if parent.run.replacements:
        return False
    template = find_loaded_template(parent, action)
    if template is None or template.ready is None:
        return False
    return not template.ready.needs_check and not template.ready.delays_successors(action.settings)


async def _delays_successors(frame: Frame, task: Task) -> bool:
    action = task.action
    if isinstance(action, Action):
        with suppress(Exception):  # the task's own check reports it
            template = find_loaded_template(frame, action) or await load_template(frame, action)
            return template.settings_class.delays_successors(action.settings)
    return False


async def _check_with_timeout(frame: Frame, task: TaskType) -> None:
    """A check can wait for a lock, so the timeouts of `frame` and its containers apply to it."""
    timeout = _get_shortest_timeout(frame)
    context = ValidationContext(frame)
    try:
        async with asyncio.timeout(timeout) as deadline:
            await run_phase(task, "check", context)
    except TimeoutError:
        if not deadline.expired():
            raise
        reason = f"its check timed out after {timeout:g}s"
        frame.cancellation.expire(reason)
        context.log.warning(f"{reason}, and is left until just before it runs")


def _get_shortest_timeout(frame: Frame | None) -> float | None:
    """Only constant timeouts count."""
    timeouts = []
    while isinstance(frame, ValidationFrame):
        timeout = frame.definition.timeout
        if isinstance(timeout, float) and timeout:
            timeouts.append(timeout)
        frame = frame.parent
    return min(timeouts, default=None)
