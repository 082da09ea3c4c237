"""The interface between a step and the flow that runs it."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain import Context
from packtrain.errors import PacktrainError, TaskError, UnresolvedValueError
from packtrain_flow.data.batch import Batch, OriginRegistry, RowErrors, RowSequence
from packtrain_flow.data.columns import extend_schema
from packtrain_flow.data.error_output import ERROR_COLUMNS, ErrorSettings
from packtrain_flow.database.sessions import DatabaseRegistry, Query, TableLock
from packtrain_flow.execution.batch_queue import BatchQueue
from packtrain_flow.execution.flow_resources import FlowResources
from packtrain_flow.execution.fusion import RowwiseRun
from packtrain_flow.execution.row_counter import RowCounter
from packtrain_flow.execution.secret_columns import SecretColumns
from packtrain_flow.files import DispositionOverrides, ErrorPolicy

MAIN = ""
"""The name of a step's main output."""
ERRORS = "errors"
"""The name of the output for redirected rows."""

type OutputBatches = Mapping[str, Batch]
"""Batches by output name."""


class StepPlan(NamedTuple):
    """The result of planning a step: its output schemas, and how to run it."""

    outputs: Mapping[str, pa.Schema]
    run: Callable[[], Awaitable[None]]
    """Consumes the step's inputs and emits its outputs."""
    prepare: Callable[[], Awaitable[None]] | None = None
    """Creates or empties a table, before any step runs."""
    query: Query | None = None
    """The query that the step reads. It is opened before any `prepare` is called."""
    lock: TableLock | None = None
    """A lock to acquire before any query is opened."""
    required_columns: Collection[str] | None = None
    """The input columns that the step reads, or None for all. This opts in to column pruning.

    Its batches then have these and `StepContext.used_columns`, but may lack any other column.
    """


@dataclass
class FlowContext:
    """The state that all steps of one flow share."""

    task_context: Context
    resources: FlowResources
    databases: DatabaseRegistry
    row_counter: RowCounter
    origins: OriginRegistry = field(default_factory=OriginRegistry)


class StepContext:
    """The inputs, outputs and error handling of the step `name`, and the services of its flow."""

    def __init__(self, name: str, error_settings: ErrorSettings, flow: FlowContext) -> None:
        self.name = name
        self.on_error = error_settings.on_error
        self.task_context = flow.task_context
        self.resources = flow.resources
        self.origins = flow.origins
        self.get_database = flow.databases.get
        self.run_in_thread = flow.resources.run_in_thread
        self.inputs: list[BatchQueue] = []
        self.output_queues: dict[str, list[BatchQueue]] = {}
        """For each output that is read, the input queues of the steps that read it."""
        self.position_columns: Sequence[str] = ()
        """The columns in which `error_codes` counts positions."""
        self.used_columns: set[str] | None = None
        """The output columns that later steps use, or None for all. It is set before `run`.

        The step may omit other columns from its batches, if the same rows fail without them.
        """
        self.is_optimized = False
        """Whether the step may use a faster algorithm in place of its general one."""
        self.secret_columns = SecretColumns(flow.task_context)
        self._error_settings = error_settings
        self._row_counter = flow.row_counter
        self._collected_errors: list[Exception] = []

    @property
    def input_schema(self) -> pa.Schema:
        """The schema of the first input."""
        return self.inputs[0].schema

    def prune_schema(self, schema: pa.Schema, required_names: Collection[str] = ()) -> pa.Schema:
        """Return the fields of `schema` that are in `used_columns` or `required_names`."""
        if self.used_columns is None:
            return schema
        names = self.used_columns.union(required_names)
        return pa.schema(field for field in schema if field.name in names)

    @contextmanager
    def collect_errors(self, subject: str = "") -> Iterator[None]:
        """Collect each `PacktrainError` of the block, prefixed with `subject`, and continue.

        The runner raises the collected errors after `StepType.plan` returns.
        """
        try:
            yield
        except* PacktrainError as errors:
            for error in errors.exceptions:
                if subject:
                    prefix_error(subject, error)
                self._collected_errors.append(error)

    def raise_collected_errors(self) -> None:
        """Raise the errors from `collect_errors` as a group, if there are any."""
        errors = self._collected_errors
        self._collected_errors = []
        if errors:
            raise ExceptionGroup(self.name, errors)

    def log_warning(self, message: str) -> None:
        """Write `message` to the task's log, prefixed with the step's name."""
        self.task_context.log.warning(f"step '{self.name}': {message}")

    def create_row_sequence(self) -> RowSequence:
        """Return a sequence of origins for new rows that this step produces."""
        return RowSequence(self.origins.add_source(f"the output of '{self.name}'"))

    def resolve_policy(self, overrides: DispositionOverrides) -> ErrorPolicy:
        """Return the step's dispositions with the `overrides` of one column or case."""
        step_dispositions = (self.on_error, self._error_settings.on_truncation)
        overrides_redirect = "redirect" in (overrides.on_error, overrides.on_truncation)
        if overrides_redirect and "redirect" not in step_dispositions:
            raise TaskError(
                f"a column or case uses 'redirect', but the step has on_error: {self.on_error}; "
                "set on_error: redirect on the step"
            )
        return overrides.resolve_policy(*step_dispositions)

    def get_error_schema(self, schema: pa.Schema) -> pa.Schema:
        """Return the schema of the `errors` output for rows of `schema`."""
        return extend_schema(schema, self._error_settings.error_columns)

    def get_passthrough_outputs(self) -> dict[str, pa.Schema]:
        """Return the output schemas of a step that emits its input rows unchanged."""
        return {MAIN: self.input_schema, ERRORS: self.get_error_schema(self.input_schema)}

    def plan_streaming(
        self,
        process: Callable[[Batch], OutputBatches],
        outputs: Mapping[str, pa.Schema],
        required_columns: Collection[str] | None = None,
    ) -> StepPlan:
        """Return a plan that runs `process_input(process)`, with `outputs` and `errors`."""
        all_outputs = {ERRORS: self.get_error_schema(self.input_schema), **outputs}
        run = RowwiseRun(process, self.inputs[0], self.emit, self.resources)
        return StepPlan(all_outputs, run, required_columns=required_columns)

    async def process_input(self, process: Callable[[Batch], OutputBatches]) -> None:
        """Call `process` in a thread for each batch of the first input, and emit its result."""
        await RowwiseRun(process, self.inputs[0], self.emit, self.resources)()

    async def emit(self, batches: OutputBatches) -> None:
        """Count `batches`, and queue them for the steps that read their outputs."""
        for output, batch in batches.items():
            self.count_rows(output, len(batch))
            if len(batch):
                for queue in self.output_queues.get(output, ()):
                    await queue.put(batch)

    def count_rows(self, output: str, row_count: int) -> None:
        """Add `row_count` to the progress that is reported for `output`."""
        self._row_counter.add(format_output_name(self.name, output), row_count)

    def apply_disposition(self, batch: Batch, result: Batch, errors: RowErrors) -> dict[str, Batch]:
        """Route `result`, which has one row for each row of the input `batch`, by `on_error`.

        The rows with `errors` are taken from `batch` and passed to `reject_rows`, unless ignored.
        """
        if not errors or (self.on_error == "ignore" and errors.is_fatal is None):
            return {MAIN: result}
        rejected = self.reject_rows(batch, errors)
        return {ERRORS: rejected, MAIN: result.filter(errors.reasons.is_null())}

    def reject_rows(self, batch: Batch, errors: RowErrors) -> Batch:
        """Return the rows of `batch` that have `errors`, in the schema of the `errors` output.

        Raise a `TaskError` for the first row whose disposition is "fail".
        """
        has_error = errors.reasons.is_valid()
        is_fatal = errors.is_fatal
        if is_fatal is None and self.on_error == "fail":
            is_fatal = has_error
        if is_fatal is not None and is_fatal.true_count:
            first_index = pc.indices_nonzero(is_fatal)[0].as_py()
            raise TaskError(self._format_row_error(batch, errors, first_index))
        rejected = batch.filter(has_error)
        failed_columns = errors.columns.filter(has_error)
        sources, line_numbers = self.origins.decode(rejected.origins)
        arrays = (sources, line_numbers, failed_columns, errors.reasons.filter(has_error))
        columns = dict(zip(ERROR_COLUMNS, arrays, strict=True))
        error_codes = self._error_settings.error_codes
        if error_codes:
            is_truncation = errors.is_truncation
            if is_truncation is not None:
                is_truncation = is_truncation.filter(has_error)
            columns |= error_codes.build_columns(
                failed_columns, is_truncation, self.position_columns
            )
        return rejected.with_columns(self.get_error_schema(batch.rows.schema), columns)

    def _format_row_error(self, batch: Batch, errors: RowErrors, index: int) -> str:
        location = self.origins.describe(batch.origins[index].as_py())
        column = errors.columns[index].as_py()
        if column:
            location += f", column {column}"
        reason = self.secret_columns.mask_reason(str(errors.reasons[index]), batch.rows, index)
        return f"{location}: {reason}"


def format_output_name(step_name: str, output: str) -> str:
    """Return `step_name.output`, or only `step_name` for the main output."""
    return step_name if output == MAIN else f"{step_name}.{output}"


def prefix_error(subject: str, error: Exception) -> Exception:
    """Add `subject` to the message of `error`, or as a note if it is not ours. Return `error`.

    An `UnresolvedValueError` is left unchanged, since it reports no problem.
    """
    if isinstance(error, PacktrainError):
        error.args = (f"{subject}: {error}", *error.args[1:])
    elif not isinstance(error, UnresolvedValueError):
        error.add_note(f"in {subject}")
    return error
