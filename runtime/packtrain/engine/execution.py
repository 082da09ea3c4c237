"""One run of a top package, from the binding of its parameters to its last event."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packtrain import events
from packtrain.concurrency import ThreadPool
from packtrain.contracts import DefinitionLoader
from packtrain.engine.context import FrameLogger, TaskContext
from packtrain.engine.control import lifecycle
from packtrain.engine.control.child_package import run_package
from packtrain.engine.control.dispatch import execute_frame
from packtrain.engine.failures import create_failure
from packtrain.engine.frame import Frame, Run
from packtrain.engine.ledger.run_ledger import Ledger
from packtrain.engine.planning.task_selection import resolve_overrides
from packtrain.engine.resources.session_pool import ResolvedConnection
from packtrain.engine.run_state import PriorityClass, RunOptions
from packtrain.engine.scope import connections, evaluation, variables
from packtrain.engine.scope.name_resolution import read_cell
from packtrain.engine.scope.parameters import PROJECT_PREFIX
from packtrain.engine.scope.run_arguments import RunArguments
from packtrain.engine.validation.context import require_online, resolve_for_validation
from packtrain.engine.validation.frame import ValidationFrame
from packtrain.engine.validation.validator import Validator
from packtrain.engine.values.variable_cell import Value, VariableCell
from packtrain.errors import PacktrainError, RefusedError, StateError, format_unknown_name
from packtrain.event_bus import FlushTimers, Listener
from packtrain.model import Package, Project


class Execution:
    """The engine's interface to the runtime, for one run of `package` in `project`.

    Call `bind`, then either `validate`, or `listen` and `run`. Always call `close`.
    """

    def __init__(
        self,
        project: Project,
        package: Package,
        options: RunOptions,
        library: DefinitionLoader,
        threads: ThreadPool,
    ) -> None:
        self.project = project
        self.package = package
        self.state = Run(project, options, library, threads)
        self.state.create_context = TaskContext
        self.state.execute_frame = execute_frame
        self._arguments = RunArguments(self.state, project, package)
        self._parameter_cells: dict[str, VariableCell] = {}
        self._is_active = False
        self.is_running = False
        """True from the publication of `RunStarted` to that of `RunFinished`."""
        self.is_end_stored = False
        """True once all durable subscribers have stored `RunFinished`."""

    async def bind(
        self, *, previous_arguments: Mapping[str, Any] | None = None, at_design_time: bool = False
    ) -> None:
        """Bind the parameters and check the overrides, or raise `RefusedError`.

        A resume passes its `earlier` arguments. Required parameters may be missing
        `at_design_time`.
        """
        run = self.state
        if run.options.env and run.options.env not in self.project.environments:
            raise RefusedError(
                format_unknown_name("environment", run.options.env, self.project.environments)
            )
        run.order = run.options.order or self.package.order
        run.is_design_time = at_design_time
        try:
            root = await self._arguments.create_root_frame(previous_arguments or {})
        except RefusedError:
            raise
        except PacktrainError as error:
            raise RefusedError(self.mask(str(error))) from None
        self._is_active = True
        self._parameter_cells = dict(root.package.parameters)
        for name, cell in root.package.project_parameters.items():
            self._parameter_cells[PROJECT_PREFIX + name] = cell
        self._register_url_passwords()
        await resolve_overrides(run)

    def _register_url_passwords(self) -> None:
        """This must precede the first event, which could contain one."""
        run = self.state
        for _, definition in connections.iterate_connections(run.root):
            run.secrets.add_from_connection(definition.settings)
        for definition in run.options.connections.values():
            run.secrets.add_from_connection(definition.settings)
        for cell in self._parameter_cells.values():
            if isinstance(cell.value.content, str):
                run.secrets.add_from_url(cell.value.content)

    @property
    def parameters(self) -> dict[str, Any]:
        """The value of every parameter by qualified name, with sensitive ones as `Secret`."""
        cells = self._parameter_cells
        return {name: self.state.protect_value(cell.value) for name, cell in cells.items()}

    @property
    def parameters_to_replay(self) -> dict[str, Any]:
        """The `parameters` that a resume must pass to `bind`."""
        return {
            name: value
            for name, value in self.parameters.items()
            if self._arguments.must_replay(name, value)
        }

    async def resolve_checkpoint_file(self) -> Path | None:
        """Evaluate the package's `checkpoint.file`, and return its path or None."""
        if not self.package.checkpoint or self.package.checkpoint.file is None:
            return None
        scope = self.state.root.create_child(self.package, "pass", "")
        scope.begin_unit_of_work()
        try:
            await variables.declare_variables(scope)
            file = await evaluation.evaluate_setting(scope, self.package.checkpoint.file)
        except PacktrainError as error:
            raise RefusedError(f"checkpoint.file: {create_failure(scope, error).message}") from None
        self.state.ledger = Ledger()  # the decisions of this evaluation belong to no run
        return self.state.get_locator(self.project).locate(file)

    async def evaluate_settings(self, tree: Any) -> Any:
        """Evaluate `tree`, which holds settings of the project, such as a subscriber's."""
        value = await evaluation.evaluate_tree(self.state.root.package.project_frame, tree)
        return value.content

    async def resolve_connection(self, name: str) -> ResolvedConnection:
        """Resolve the project's connection `name`."""
        frame = self.state.root.package.project_frame
        if not self.state.is_design_time:
            return await connections.resolve_connection(frame, name)
        resolved = await resolve_for_validation(frame, name)
        require_online(frame)
        return resolved

    def mask(self, text: str) -> str:
        """Return `text` with the run's secrets masked."""
        return self.state.secrets.mask(text)

    async def validate(self, validator: Validator, *, all_connections: bool) -> None:
        """Check the package with `validator`, and with `all_connections` those of the project."""
        root = ValidationFrame.copy_root(self.state.root)
        project_frame = ValidationFrame.copy_root(root.package.project_frame)
        self.state.root = root
        root.package.project_frame = project_frame
        project_frame.package.project_frame = project_frame
        root.begin_unit_of_work()
        with validator.collect_problems(root):
            await variables.declare_variables(root)
            await validator.check_package(root)
        if all_connections:
            for name, definition in self.project.connections.items():
                await validator.check_connection(root, name, definition.place)

    def add_listeners(self, listeners: Sequence[Listener], alarms: FlushTimers) -> None:
        """Subscribe `listeners` to the run's events. A failure to store one aborts the run."""
        self.state.bus.connect(listeners, self._on_storage_failure, alarms)

    async def run(
        self, attempt: int, job: str | None, request: Mapping[str, Any], warnings: Sequence[str]
    ) -> events.RunFinished:
        """Run the package, and return its last event once that is stored.

        `attempt`, `job` and `request` go into `RunStarted`, after which `warnings` are logged.
        """
        run = self.state
        root = run.root
        start_time = run.loop.time()
        started = events.RunStarted(
            run=run.id,
            path=root.path,
            project=self.project.name,
            job=job,
            parameters=events.to_json_value(self.parameters),
            attempt=attempt,
            request=request,
        )
        self.is_running = True
        if attempt == 1:
            run.publish(started)
        else:  # the ledger visits every record of the earlier attempts
            run.bus.publish(started)
            await run.threads.run(run.ledger.apply, started)
        for warning in (*warnings, *_get_resume_warnings(run.ledger)):
            run.publish(events.Log(run=run.id, path=root.path, level="warning", message=warning))
        root.register()
        status = await lifecycle.execute(root, self._run_top_package)
        return await self._finish(status, run.loop.time() - start_time)

    async def _run_top_package(self, root: Frame) -> None:
        limit = self.state.options.max_threads
        if not limit:
            limit = await evaluation.evaluate_setting(root, self.package.max_parallel)
        if limit:
            self.state.slots.resize(limit)
        await run_package(root)

    def _get_run_status(self, status: events.TaskStatus) -> events.RunStatus:
        root = self.state.root
        if self.state.is_suspended:
            return "waiting"
        is_complete = not (root.has_failed or root.attempt.is_incomplete)
        is_cancelled = root.cancellation.is_cancelled
        if status in ("succeeded", "disabled") and is_complete:
            return "succeeded"
        if self.state.min_priority_class is PriorityClass.HANDLER and (
            is_cancelled or not root.has_failed
        ):
            return "interrupted"
        if is_cancelled:
            return "cancelled"
        return "failed"

    async def _finish(self, status: events.TaskStatus, duration: float) -> events.RunFinished:
        run = self.state
        root = run.root
        run_status = self._get_run_status(status)
        final_values = {
            name: run.protect_value(_read_final_value(cell))
            for name, cell in root.variables.items()
        }
        finished = events.RunFinished(
            run=run.id,
            path=root.path,
            status=run_status,
            duration=duration,
            error=root.attempt.cause if run_status == "failed" else None,
            variables=final_values,
        )
        self.is_running = False
        run.publish(finished)
        run.bus.end()
        try:
            await run.bus.wait_until_stored()
        except StateError as error:
            return finished.with_failure(error)
        self.is_end_stored = True
        return finished

    def cancel(self) -> None:
        """Interrupt all running tasks. It has no effect before `bind` or after `close`."""
        if self._is_active:
            self.state.root.cancel()

    def drain(self) -> None:
        """Start no more tasks, and let the running ones finish."""
        self.state.min_priority_class = PriorityClass.HANDLER
        FrameLogger(self.state.root).warning("winding down: no more tasks will start")
        if self.state.wait_monitor:
            self.state.wait_monitor.request_check()

    def suspend_if_dormant(self) -> bool:
        """If all its work waits for signals or approvals, end the attempt and return True."""
        monitor = self.state.wait_monitor
        return self.state.is_suspended or bool(monitor and monitor.suspend_if_dormant())

    def _on_storage_failure(self, error: Exception) -> None:
        root = self.state.root
        lifecycle.abort_run(root, create_failure(root, error))

    async def close(self) -> None:
        """Close the database sessions and the event bus."""
        await self.state.session_pool.close()
        await self.state.bus.close()
        if self._is_active:
            self._is_active = False
            self._break_reference_cycles()

    def _break_reference_cycles(self) -> None:
        """Let reference counting free the run. Collecting it slows small runs by over 10%."""
        run = self.state
        del run.root.package.project_frame.package.project_frame
        run.wait_monitor = None
        del run.root
        del run.slots


def _get_resume_warnings(ledger: Ledger) -> list[str]:
    warnings = []
    if ledger.repeated_paths:
        paths = ", ".join(ledger.repeated_paths)
        warnings.append(f"these tasks had finished, and run again if reached: {paths}")
    if ledger.retained_paths:
        paths = ", ".join(dict.fromkeys(ledger.retained_paths))
        warnings.append(
            "these tasks follow one that runs again, but are restored so that no row is added "
            f"twice: {paths}. Use --redo or on_resume: rerun to repeat them"
        )
    return warnings


def _read_final_value(cell: VariableCell) -> Value:
    try:
        return read_cell(cell)
    except Exception:  # a computed variable may have no value at the end
        return Value(None)
