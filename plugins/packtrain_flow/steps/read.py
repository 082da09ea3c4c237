"""The `read` step."""

from collections.abc import AsyncIterator, Generator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from packtrain.errors import NotFoundError, TaskError
from packtrain.expressions import types
from packtrain.file_changes import normalize_path
from packtrain.model import Function
from packtrain_flow.conversion.array_builders import nullify_unless
from packtrain_flow.data.array_conversion import convert_array
from packtrain_flow.data.batch import BATCH_ROWS, Batch, RowErrors, RowSequence
from packtrain_flow.data.columns import (
    copy_field,
    create_field,
    create_schema,
    find_field,
    find_fields,
    normalize_type,
)
from packtrain_flow.data.python_rows import to_table
from packtrain_flow.data.type_conversion import (
    ColumnConversion,
    convert_columns,
    convert_columns_or_raise,
    fit_type,
    plan_conversion,
    plan_result_conversion,
)
from packtrain_flow.database.sessions import TableSource
from packtrain_flow.execution.step_context import ERRORS, MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.execution.user_functions import RESULT_LABEL, iterate_results, load_function
from packtrain_flow.files import (
    Chunk,
    DispositionOverrides,
    ErrorPolicy,
    Notation,
    Reader,
    ReadFile,
    Rejects,
    open_reader,
    to_data_type,
)
from packtrain_flow.files.column_binding import get_header_names, inherit_notation
from packtrain_flow.files.handling import can_only_truncate
from packtrain_flow.files.source_file import SourceFile
from packtrain_flow.steps.setting_checks import get_location_key, reject_inapplicable_keys
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar


class Read(StepType, ReadFile, TableSource):
    """Reads a `file`, `table`, `query`, object `variable` or `function`, or literal `rows`."""

    short_form = "file"
    dispositions = ("fail", "redirect")
    can_truncate = True
    takes_input = False

    variable: str | None = None
    function: Function | None = None
    rows: Any = None
    """A list of mappings or, from Python, anything that a `function` may return."""
    batch_rows: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        source_key = get_location_key(
            self, "file", "table", "query", "variable", "function", "rows"
        )
        common_keys = {"columns", "batch_rows", *Notation.model_fields}
        keys_by_source = {
            "file": set(ReadFile.model_fields),
            "table": {"connection"},
            "query": {"connection", "parameters"},
        }
        allowed_keys = common_keys | keys_by_source.get(source_key, set())
        reject_inapplicable_keys(self, source_key, allowed_keys)
        if self.function and not self.columns:
            raise ValueError("a 'function' needs its 'columns' declared")
        return self

    async def plan(self, context: StepContext) -> StepPlan:
        if self.file is not None:
            return await self._plan_file(context, self.file)
        if self.variable is not None:
            return await self._plan_variable(context, self.variable)
        if self.function is not None:
            return await self._plan_function(context, self.function)
        if self.rows is not None:
            return await self._plan_rows(context, "the list 'rows'", self.rows)
        database = await context.get_database(self.connection or "")
        query = await database.prepare_query(self, self._source_names if self.lenient else ())
        batches = query.iterate_batches(self.batch_rows)
        return self._plan_batches(context, self.label, query.schema, batches)._replace(query=query)

    @property
    def _source_names(self) -> list[str]:
        """The name in the source of each declared column."""
        return list(get_header_names(self).values())

    def _resolve_policies(self, context: StepContext) -> dict[str, ErrorPolicy]:
        return {name: context.resolve_policy(column) for name, column in self.columns.items()}

    async def _plan_file(self, context: StepContext, file: str) -> StepPlan:
        policies = self._resolve_policies(context)
        path = context.task_context.locate(file)
        source = await context.run_in_thread(self._get_source_file, path)
        # Recorded before it is opened, so that a file with an invalid header counts as not loaded.
        await context.task_context.record_inputs({source.normalized_path: source.version})
        reader = await context.run_in_thread(self._open_reader, path, policies)
        if reader.is_empty and not self.allow_empty:
            context.log_warning(f"{file} is empty")
        origin_offset = to_int_scalar(context.origins.add_source(file, reader.unit))
        output_names = reader.schema.names
        if self.lenient and self.columns:
            output_names = list(self.columns)
        raw_names = [self.raw_line] if self.raw_line else output_names
        raw_schema = pa.schema(dict.fromkeys(raw_names, pa.string()))
        converter = _SourceConverter(context, pa.schema(map(reader.schema.field, output_names)), {})

        def route_chunk(chunk: Chunk) -> OutputBatches:
            outputs = {}
            rejects = chunk.rejects
            if rejects:
                raw_rows = rejects.values.select(context.prune_schema(raw_schema).names)
                raw_batch = Batch(raw_rows, pc.add(rejects.lines, origin_offset))
                errors = self._get_row_errors(context, rejects, policies)
                outputs[ERRORS] = context.reject_rows(raw_batch, errors)
            batch = Batch(chunk.rows, pc.add(chunk.lines, origin_offset))
            outputs[MAIN] = converter.convert_or_raise(batch)
            return outputs

        def read_chunks() -> Generator[OutputBatches]:
            reader.prune_columns(context.prune_schema(reader.schema, converter.source_names).names)
            chunks = reader.read_chunks(self.batch_rows)
            context.resources.register(chunks.close)
            with nullcontext() if self.live else source.guard_read():
                yield from map(route_chunk, chunks)

        async def run() -> None:
            async for outputs in context.resources.iterate_in_thread(read_chunks()):
                await context.emit(outputs)
            if reader.skipped_row_count:
                context.count_rows("skipped", reader.skipped_row_count)
            for warning in reader.warnings.values():
                context.log_warning(warning)

        return StepPlan({MAIN: converter.schema, ERRORS: context.get_error_schema(raw_schema)}, run)

    def _get_source_file(self, path: Path) -> SourceFile:
        try:
            return SourceFile(path, normalize_path(path), path.stat())
        except OSError as error:
            open_reader(path, self)  # raises the specific error, such as an unknown format
            raise TaskError(f"cannot read {path}: {error.strerror}") from None

    def _open_reader(self, path: Path, policies: Mapping[str, ErrorPolicy]) -> Reader:
        """Open `path`. The reader itself truncates values and ignores errors, by `policies`."""
        columns = {
            name: column.model_copy(update=policies[name]._asdict())
            for name, column in self.columns.items()
        }
        return open_reader(path, self.model_copy(update={"columns": columns}))

    def _get_row_errors(
        self, context: StepContext, rejects: Rejects, policies: Mapping[str, ErrorPolicy]
    ) -> RowErrors:
        """Return the errors of `rejects`, with their columns' dispositions or else the step's."""
        errors = RowErrors()
        for name in set(rejects.columns.unique().to_pylist()) & policies.keys():
            reasons = nullify_unless(
                rejects.reasons, pc.equal(rejects.columns, to_string_scalar(name))
            )
            target_type = self.columns[name].type
            disposition = policies[name].get_conversion_disposition(target_type)
            is_truncation = can_only_truncate(target_type)
            errors.add_with_disposition(name, reasons, disposition, is_truncation=is_truncation)
        return errors.add_with_disposition(rejects.columns, rejects.reasons, context.on_error)

    async def _plan_function(self, context: StepContext, function: Function) -> StepPlan:
        loaded_function = await load_function(context, function, {})
        policies = self._resolve_policies(context)
        schema = pa.schema(create_field(name, column.type) for name, column in self.columns.items())
        source_names = self._source_names
        # The types can differ between results, so rejected rows are text, as for a file.
        raw_schema = pa.schema(dict.fromkeys(source_names, pa.string()))
        row_sequence = RowSequence(context.origins.add_source(RESULT_LABEL))

        def route_rows(rows: pa.RecordBatch) -> OutputBatches:
            fields = {name: find_field(rows.schema, name, RESULT_LABEL) for name in source_names}
            conversions = []
            for source_name, (name, column) in zip(source_names, self.columns.items(), strict=True):
                source = fields[source_name]
                notation = inherit_notation(column, self)
                conversions.append(
                    plan_result_conversion(source, name, column.type, notation, policies[name])
                )
            columns, errors = convert_columns(rows, conversions)
            batch = row_sequence.create_batch(rows)
            result = batch.with_columns(schema, columns)
            if errors:
                text_columns = {
                    name: convert_array(rows[field.name], types.STRING).values
                    for name, field in fields.items()
                }
                batch = batch.with_columns(raw_schema, text_columns)
            return context.apply_disposition(batch, result, errors)

        async def run() -> None:
            async for value in iterate_results(context, loaded_function):
                table = await context.run_in_thread(to_table, value, RESULT_LABEL, raw_schema.names)
                for rows in table.to_batches(self.batch_rows or BATCH_ROWS):
                    await context.emit(await context.run_in_thread(route_rows, rows))

        return StepPlan({MAIN: schema, ERRORS: context.get_error_schema(raw_schema)}, run)

    async def _plan_variable(self, context: StepContext, name: str) -> StepPlan:
        value = context.task_context.variables[name]
        label = f"the variable {name}"
        if value is None and not self.columns:
            raise NotFoundError(f"{label} holds no rows yet; declare its 'columns'")
        return await self._plan_rows(context, label, value)

    async def _plan_rows(self, context: StepContext, label: str, value: Any) -> StepPlan:
        rows = [] if value is None else value
        table = await context.run_in_thread(to_table, rows, label, self._source_names)

        async def iterate_batches() -> AsyncIterator[pa.RecordBatch]:
            if value is None:
                raise TaskError(f"{label} has not been set")
            for batch in table.to_batches(self.batch_rows or BATCH_ROWS):
                yield batch

        return self._plan_batches(context, label, table.schema, iterate_batches())

    def _plan_batches(
        self,
        context: StepContext,
        label: str,
        source_schema: pa.Schema,
        batches: AsyncIterator[pa.RecordBatch],
    ) -> StepPlan:
        """Return the plan for `batches` of `source_schema`. `label` names them in messages."""
        if self.lenient and self.columns:  # only the declared columns are read
            with context.collect_errors(label):
                fields = find_fields(source_schema, self._source_names)
            context.raise_collected_errors()
            source_names = [field.name for field in fields]
            names = list(self.columns)
            source_schema = pa.schema(map(copy_field, fields, names, strict=True))
            batches = (rows.select(source_names).rename_columns(names) async for rows in batches)
        source_schema = create_schema(map(copy_field, source_schema))
        conversions = {}
        for name, column in self.columns.items():
            with context.collect_errors(label):
                source = find_field(source_schema, name if self.lenient else column.header or name)
                notation = inherit_notation(column, self)
                policy = context.resolve_policy(column)
                target_type = fit_type(column.type, source)
                conversion = plan_conversion(source, name, target_type, notation, policy)
                conversions[source.name] = conversion
        converter = _SourceConverter(context, source_schema, conversions)
        row_sequence = RowSequence(context.origins.add_source(label))

        async def run() -> None:
            async for rows in batches:
                batch = row_sequence.create_batch(rows)
                await context.emit(await context.run_in_thread(converter.route_batch, batch))

        outputs = {MAIN: converter.schema, ERRORS: context.get_error_schema(source_schema)}
        return StepPlan(outputs, run)


class _SourceConverter:
    """Converts rows of `source_schema` to the step's output `schema`.

    `declared` has the conversions of declared columns by source name. Other columns keep their
    names, and their Arrow types are normalized.
    """

    def __init__(
        self,
        context: StepContext,
        source_schema: pa.Schema,
        declared: Mapping[str, ColumnConversion],
    ) -> None:
        self._context = context
        self._conversions = list(declared.values())
        columns = []
        for field in source_schema:
            if field.name in declared:
                conversion = declared[field.name]
                columns.append(create_field(conversion.target_name, conversion.target_type))
                continue
            normalized_type = normalize_type(field.type)
            columns.append(copy_field(field.with_type(normalized_type)))
            if normalized_type != field.type:
                policy = context.resolve_policy(DispositionOverrides())
                data_type = to_data_type(field.type)
                conversion = ColumnConversion(field.name, field.name, data_type, policy=policy)
                self._conversions.append(conversion)
        self.schema = create_schema(columns)
        self.source_names = [conversion.source_name for conversion in self._conversions]
        """The source columns that are converted, which can fail even if no step uses them."""

    def route_batch(self, batch: Batch) -> OutputBatches:
        """Convert `batch`, and apply the step's dispositions to the rows that fail."""
        columns, errors = convert_columns(batch.rows, self._conversions)
        result = batch.with_columns(self.schema, columns)
        return self._context.apply_disposition(batch, result, errors)

    def convert_or_raise(self, batch: Batch) -> Batch:
        """Convert `batch`, whose rows a file reader has already accepted."""
        columns = convert_columns_or_raise(batch.rows, self._conversions)
        return batch.with_columns(self.schema, columns)
