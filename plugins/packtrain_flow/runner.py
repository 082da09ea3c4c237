"""Plans a flow against its files and databases, and runs the plan."""

from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from packtrain import Context
from packtrain.concurrency import flatten_exception_group
from packtrain.errors import TaskError
from packtrain_flow.database.sessions import DatabaseRegistry
from packtrain_flow.definition.step_definition import Step
from packtrain_flow.definition.step_graph import StepOutput, resolve_step_inputs
from packtrain_flow.execution.batch_queue import BatchQueue
from packtrain_flow.execution.coroutines import run_concurrently
from packtrain_flow.execution.flow_resources import FlowResources
from packtrain_flow.execution.optimizer import optimize_flow
from packtrain_flow.execution.row_counter import RowCounter
from packtrain_flow.execution.step_context import FlowContext, StepContext, StepPlan, prefix_error
from packtrain_flow.execution.step_type import get_raw_setting


@asynccontextmanager
async def plan_flow(steps: Mapping[str, Step], task_context: Context) -> AsyncIterator[FlowRunner]:
    """Yield a runner with `steps` planned, and release its sessions and resources on exit."""
    async with AsyncExitStack() as exit_stack:
        resources = FlowResources(task_context)
        databases = DatabaseRegistry(task_context, exit_stack, _get_write_connections(steps))
        flow_context = FlowContext(task_context, resources, databases, RowCounter(task_context))
        runner = FlowRunner(steps, flow_context)
        try:
            await runner.plan()
            yield runner
        finally:
            await resources.close()


def _get_write_connections(steps: Mapping[str, Step]) -> dict[str, bool]:
    """Return the `autocommit` setting of each connection that `steps` write to, by its name."""
    autocommit_by_name: dict[str, bool] = {}
    for step in steps.values():
        connection = step.action.get_write_connection()
        if connection is None:
            continue
        name, autocommit = connection
        if autocommit_by_name.setdefault(name, autocommit) != autocommit:
            raise TaskError(f"the steps that write to '{name}' must agree on autocommit")
    return autocommit_by_name


class FlowRunner:
    """Plans `steps` in dependency order, and then runs all of them concurrently."""

    def __init__(self, steps: Mapping[str, Step], flow_context: FlowContext) -> None:
        self._steps = steps
        self._flow_context = flow_context
        self._contexts: dict[str, StepContext] = {}
        self._plans: dict[str, StepPlan] = {}

    async def plan(self) -> None:
        """Plan every step, and raise the errors of all steps together.

        An `UnresolvedValueError` is raised unchanged among them, for the engine to handle.
        """
        errors: list[Exception] = []
        for name, sources in resolve_step_inputs(self._steps).items():
            try:
                await self._plan_step(name, sources)
            except Exception as error:
                for leaf in flatten_exception_group(error):
                    assert isinstance(leaf, Exception)
                    errors.append(prefix_error(f"step '{name}'", leaf))
        if len(errors) == 1:
            raise errors[0]
        if errors:
            raise ExceptionGroup("steps", errors)
        self._warn_of_unread_steps()

    async def _plan_step(self, name: str, sources: list[StepOutput]) -> None:
        step = self._steps[name]
        context = StepContext(name, step, self._flow_context)
        context.position_columns = list(get_raw_setting(step.action, "columns") or ())
        self._contexts[name] = context
        if any(source.step not in self._plans for source in sources):
            await step.action.check_without_inputs(context)
            return
        for source in sources:
            self._connect_input(context, source)
        with context.collect_errors():
            plan = await step.action.plan(context)
        context.raise_collected_errors()
        input_schemas = [queue.schema for queue in context.inputs]
        context.secret_columns.resolve_outputs(input_schemas, plan.outputs.values())
        self._plans[name] = plan

    def _connect_input(self, context: StepContext, source: StepOutput) -> None:
        upstream = self._contexts[source.step]
        queue = BatchQueue(self._plans[source.step].outputs[source.output])
        upstream.output_queues.setdefault(source.output, []).append(queue)
        is_side_input = bool(context.inputs)
        context.secret_columns.add_input(upstream.secret_columns, is_side_input=is_side_input)
        context.inputs.append(queue)

    def _warn_of_unread_steps(self) -> None:
        for name, context in self._contexts.items():
            if not context.output_queues and not self._steps[name].action.has_side_effects:
                context.log_warning("nothing reads its rows")

    async def run(self) -> None:
        """Lock tables, open queries, prepare targets, and then run the steps until all finish."""
        optimize_flow({self._contexts[name]: plan for name, plan in self._plans.items()})
        for name, context in self._contexts.items():
            action = self._steps[name].action
            for output in (*action.get_outputs(action), *context.output_queues):
                context.count_rows(output, 0)
        queries = {name: plan.query for name, plan in self._plans.items() if plan.query}
        try:
            await self._lock_tables()
            for name, query in queries.items():
                await _await_for_step(name, query.open())
            # In reverse order, so that a table is emptied before a table that it references.
            for name, plan in reversed(self._plans.items()):
                if plan.prepare:
                    await _await_for_step(name, plan.prepare())
            await run_concurrently(*map(self._run_step, self._plans))
        finally:
            self._flow_context.row_counter.report()
            for query in queries.values():
                await query.close()

    async def _lock_tables(self) -> None:
        """Take the locks in order of table name, so that two flows cannot deadlock."""
        locks = {name: plan.lock for name, plan in self._plans.items() if plan.lock}
        for name, lock in sorted(locks.items(), key=lambda item: item[1].table):
            await _await_for_step(name, lock.session.lock_table(lock.table))

    async def _run_step(self, name: str) -> None:
        await _await_for_step(name, self._plans[name].run())
        for queues in self._contexts[name].output_queues.values():
            for queue in queues:
                await queue.close()


async def _await_for_step(step_name: str, operation: Awaitable[None]) -> None:
    """Await `operation`, and add `step_name` to the error that it raises."""
    try:
        await operation
    except Exception as error:
        prefix_error(f"step '{step_name}'", error)
        raise
