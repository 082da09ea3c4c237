"""The `dimension` step."""

from datetime import date
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from packtrain.errors import TaskError
from packtrain.expressions import Expr, Family, types
from packtrain.model import Formula, Text
from packtrain_flow.data.array_conversion import convert_array
from packtrain_flow.data.batch import BATCH_ROWS, Batch, RowError, RowErrors
from packtrain_flow.data.columns import NameMapping, NonEmptyNameMapping, find_field
from packtrain_flow.data.type_conversion import convert_columns
from packtrain_flow.database.sessions import Database, Query, TableLock, TableSource
from packtrain_flow.execution.materialization import MaterializedRows
from packtrain_flow.execution.step_context import MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.expressions.evaluator import BatchEvaluator, BoundFormula, bind_formula
from packtrain_flow.files import to_arrow_type
from packtrain_flow.steps.dimension.input_conversion import ConvertedRows, InputConverter
from packtrain_flow.steps.dimension.member_history import HistoryChanges, HistoryComparer, Versions
from packtrain_flow.steps.dimension.member_keys import match_members, replace_keys
from packtrain_flow.steps.dimension.table import DimensionColumns, DimensionTable
from packtrain_sql.arrow.batches import drop_rows
from packtrain_sql.arrow.precise_times import to_python_values
from packtrain_sql.arrow.scalars import to_arrow_array
from packtrain_sql.arrow.write_tags import allows_rounding

# Without an index on the keys, each write scans the table.
_MEMBERS_PER_WRITE = 8 * BATCH_ROWS


class Dimension(StepType):
    """Loads a slowly changing dimension: `type1` columns are overwritten, `type2` keep history."""

    dispositions = ("fail", "redirect")
    has_side_effects = True

    connection: Text
    table: Text
    keys: NonEmptyNameMapping
    type1: NameMapping = Field(default_factory=dict)
    type2: NameMapping = Field(default_factory=dict)
    effective: Formula | None = None
    from_: str | None = None
    to: str | None = None
    current: str | None = None
    open_end: date | None = None
    autocommit: bool = False

    @model_validator(mode="after")
    def _require_period_columns(self) -> Self:
        settings = (self.type2, self.effective, self.from_, self.to, self.current, self.open_end)
        if any(settings) and not (self.from_ and self.to):
            raise ValueError("history needs the columns 'from' and 'to', which date each version")
        return self

    def get_write_connection(self) -> tuple[str, bool]:
        return self.connection, self.autocommit

    async def check_without_inputs(self, context: StepContext) -> None:
        await self._prepare_query(await context.get_database(self.connection))

    async def _prepare_query(self, database: Database) -> Query:
        validity_names = [name for name in (self.from_, self.to, self.current) if name]
        column_names = [*self.keys, *self.type1, *self.type2, *validity_names]
        return await database.prepare_query(TableSource(table=self.table), column_names)

    async def plan(self, context: StepContext) -> StepPlan:
        database = await context.get_database(self.connection)
        query = await self._prepare_query(database)
        table_schema = await database.get_table_schema(self.table)
        normalizations = await database.session.get_normalized_columns(self.table)
        converter = InputConverter(database, self.table, table_schema, normalizations)
        with context.collect_errors(f"table {self.table}"):
            start = _find_optional_field(table_schema, self.from_)
            end = _find_optional_field(table_schema, self.to)
            current = _find_optional_field(table_schema, self.current)
            keys = converter.add_columns(self.keys, context.input_schema)
            type1 = converter.add_columns(self.type1, context.input_schema)
            type2 = converter.add_columns(self.type2, context.input_schema)
        context.raise_collected_errors()
        columns = DimensionColumns(keys, type1, type2, start, end, current, normalizations)
        effective = _bind_effective(self.effective, context) if self.effective else None
        rounds_periods = effective is None or _may_be_rounded(effective)
        table = DimensionTable(
            database, self.table, columns, self.open_end, rounds_periods=rounds_periods
        )
        effective = effective or _bind_effective(Expr(table.now_expression), context)
        if self.effective is not None and start is not None:
            converter.add_effective_time(to_arrow_type(effective.type), start)
        loader = _DimensionLoader(context, table, query, converter, effective)
        lock = TableLock(database.session, self.table)
        return StepPlan(context.get_passthrough_outputs(), loader.run, query=query, lock=lock)


def _bind_effective(expression: Formula, context: StepContext) -> BoundFormula:
    formula = bind_formula(expression, context.input_schema, context.task_context)
    if formula.type.family is not Family.DATE:
        raise TaskError(f"effective must be a date, not {formula.type.family}")
    return formula


def _may_be_rounded(formula: BoundFormula) -> bool:
    """Return True if `formula` reads the clock, or a column that was derived from it."""
    if formula.source is not None:
        return allows_rounding(formula.source)
    return formula.is_clock_reading


def _find_optional_field(schema: pa.Schema, name: str | None) -> pa.Field | None:
    return find_field(schema, name) if name else None


class _DimensionLoader:
    """Buffers the input, compares it with the result of `query`, and writes changes to `table`."""

    def __init__(
        self,
        context: StepContext,
        table: DimensionTable,
        query: Query,
        converter: InputConverter,
        effective: BoundFormula,
    ) -> None:
        self._converter = converter
        self._context = context
        self._table = table
        self._query = query
        self._effective = effective
        self._evaluator = BatchEvaluator(context.resources)
        self._buffer = MaterializedRows(context, context.input_schema)
        self._input_chunks: list[Versions] = []
        self._errors_by_index: dict[int, RowError] = {}
        self._fails_on_error = context.on_error == "fail"

    async def run(self) -> None:
        context = self._context
        async for batch in context.inputs[0]:
            rows = await context.run_in_thread(self._convert_input, batch)
            rows = await self._converter.apply_database_conversions(
                rows, stop_at_first_error=self._fails_on_error
            )
            await context.emit(await context.run_in_thread(self._add_input, batch, rows))
        if self._input_chunks:
            await self._apply_input()
        start_index = 0
        async for batch in self._buffer.replay():
            await context.emit(await context.run_in_thread(self._route_batch, batch, start_index))
            start_index += len(batch)

    def _convert_input(self, batch: Batch) -> ConvertedRows:
        columns, errors = convert_columns(batch.rows, self._converter.conversions)
        for key in self._table.columns.keys:
            name = key.target_name
            errors.add_where(columns[name].is_null(), name, "a business key cannot be NULL")
        effective_times, reasons = self._evaluator.evaluate(self._effective, batch.rows)
        errors.add(None, reasons)
        errors.add_where(effective_times.is_null(), None, "the effective date is NULL")
        period_type = types.DATE if self._table.has_date_period else types.DATETIME
        errors.add(None, convert_array(effective_times, period_type).reasons)
        return ConvertedRows(columns, effective_times, errors)

    def _add_input(self, batch: Batch, converted: ConvertedRows) -> OutputBatches:
        """Buffer the valid rows of `batch`, and return the others."""
        columns, effective_times, errors = converted
        outputs = self._context.apply_disposition(batch, batch, errors)
        if errors:
            is_valid = errors.reasons.is_null()
            columns = {name: column.filter(is_valid) for name, column in columns.items()}
            effective_times = effective_times.filter(is_valid)
        self._buffer.add(outputs.pop(MAIN))
        if len(effective_times):
            times = convert_array(effective_times, types.DATETIME).values
            self._input_chunks.append(self._table.to_input_rows(columns, times))
        return outputs

    async def _apply_input(self) -> None:
        """Compare the buffered rows with the table, and write the changes."""
        run_in_thread = self._context.run_in_thread
        input_rows = await run_in_thread(Versions.concatenate, self._input_chunks)
        self._input_chunks.clear()
        if self._table.columns.has_collated_key:
            input_rows, stored = await self._read_collated_versions(input_rows)
        else:
            input_rows, stored = await self._read_versions(input_rows)
        comparer, changes = await run_in_thread(self._compare, input_rows, stored)
        members = await run_in_thread(changes.find_members)
        for start in range(0, len(members), _MEMBERS_PER_WRITE):
            if self._errors_by_index and self._fails_on_error:
                return
            member_slice = members[start : start + _MEMBERS_PER_WRITE]
            applied = await self._write_changes(changes, member_slice, input_rows)
            new_count = comparer.count_new_members(applied)
            self._context.count_rows("new", new_count)
            self._context.count_rows("changed", len(applied) - new_count)

    async def _read_versions(self, input_rows: Versions) -> tuple[Versions, Versions]:
        """Return `input_rows` and the stored versions of their keys, with member numbers."""
        run_in_thread = self._context.run_in_thread
        matched_chunks: list[Versions] = []
        pending_batches: list[pa.RecordBatch] = []

        def match_pending_batches() -> Versions:
            stored = self._to_stored_versions(pending_batches)
            pending_batches.clear()
            numbered_input, matched = match_members(input_rows, stored, self._table.key_names)
            matched_chunks.append(matched)
            return numbered_input

        async for rows in self._query.iterate_batches():
            # Each match hashes the input's keys again, so it waits for more rows than those.
            if sum(map(len, pending_batches)) >= 2 * input_rows.row_count:
                await run_in_thread(match_pending_batches)
            pending_batches.append(rows)
        numbered_input = await run_in_thread(match_pending_batches)
        return numbered_input, await run_in_thread(Versions.concatenate, matched_chunks)

    async def _read_collated_versions(self, input_rows: Versions) -> tuple[Versions, Versions]:
        """Like `_read_versions`, with one spelling for the keys that the table equates."""
        run_in_thread = self._context.run_in_thread
        key_names = self._table.key_names
        batches = [rows async for rows in self._query.iterate_batches()]
        stored = await run_in_thread(self._to_stored_versions, batches)
        # The stored keys come first, so that members retain their spelling.
        key_batches = [rows.values.select(key_names) for rows in (stored, input_rows)]
        keys = await run_in_thread(pa.concat_batches, key_batches)
        keys = await self._table.unify_equal_keys(keys, self._context.resources)
        stored = replace_keys(stored, keys[: stored.row_count])
        input_rows = replace_keys(input_rows, keys[stored.row_count :])
        return await run_in_thread(match_members, input_rows, stored, key_names)

    def _to_stored_versions(self, batches: list[pa.RecordBatch]) -> Versions:
        batches = batches or [Batch.create_empty(self._query.schema).rows]
        return self._table.to_stored_versions(pa.concat_batches(batches))

    def _compare(
        self, input_rows: Versions, stored: Versions
    ) -> tuple[HistoryComparer, HistoryChanges]:
        """Compute the changes, and record an error for each row that contradicts history."""
        table = self._table
        member_count = pc.max(input_rows.members).as_py() + 1
        comparer = HistoryComparer(stored, member_count, table.type1_names, table.type2_names)
        changes, conflict_indices = comparer.compare(input_rows)
        conflicts = input_rows.take(conflict_indices)
        keys = [to_python_values(conflicts.values[name]) for name in table.key_names]
        for index, time, *key in zip(
            conflict_indices.to_pylist(), conflicts.starts.to_pylist(), *keys, strict=True
        ):
            reason = (
                f"the key {', '.join(map(str, key))} has later history in the table, which "
                f"this row of {time} would change"
            )
            self._errors_by_index[index] = (None, reason)
        return comparer, changes

    async def _write_changes(
        self, changes: HistoryChanges, members: pa.Array, input_rows: Versions
    ) -> pa.Array:
        """Write the `changes` of `members`, and return the members that were written.

        A rejected change is an error for every input row of its member.
        """
        rejections = await self._table.write_changes(
            changes, members, self._context.resources, stop_at_first_error=self._fails_on_error
        )
        if not rejections:
            return members

        def record_errors() -> None:
            errors = list(rejections.values())
            rejected_members = members.take(to_arrow_array(list(rejections)))
            error_indices = pc.index_in(input_rows.members, rejected_members)
            row_indices = pc.indices_nonzero(error_indices.is_valid()).to_pylist()
            for index, error_index in zip(
                row_indices, error_indices.drop_null().to_pylist(), strict=True
            ):
                self._errors_by_index[index] = errors[error_index]

        await self._context.run_in_thread(record_errors)
        if self._fails_on_error:
            return members[:0]
        return drop_rows(members, list(rejections))

    def _route_batch(self, batch: Batch, start_index: int) -> OutputBatches:
        """Route the buffered rows `batch`, of which the first has the index `start_index`."""
        errors = RowErrors()
        if self._errors_by_index:
            batch_errors = {
                index - start_index: self._errors_by_index[index]
                for index in range(start_index, start_index + len(batch))
                if index in self._errors_by_index
            }
            errors.add_by_index(len(batch), batch_errors)
        return self._context.apply_disposition(batch, batch, errors)
