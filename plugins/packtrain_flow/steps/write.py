"""The `write` step."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Literal, Self

import pyarrow as pa
from pydantic import Field, model_validator

from packtrain.errors import TaskError, format_unknown_name
from packtrain.expressions import DataType, types
from packtrain.model import Text, Type
from packtrain_flow.data.batch import Batch, RowErrors
from packtrain_flow.data.columns import (
    Names,
    NonEmptyNameMapping,
    copy_field,
    create_schema,
    find_field,
    find_fields,
    match_names,
)
from packtrain_flow.data.keys import DuplicateKeyDetector
from packtrain_flow.data.python_rows import to_records
from packtrain_flow.data.type_conversion import (
    ColumnConversion,
    convert_columns,
    convert_columns_or_raise,
    plan_conversion,
)
from packtrain_flow.database.default_columns import TableInserter
from packtrain_flow.database.row_writer import RowWriter
from packtrain_flow.database.sessions import Database, TableLock
from packtrain_flow.execution.coroutines import consume_with_prefetch
from packtrain_flow.execution.step_context import OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.files import Notation, WriteFile, prepare_writer
from packtrain_flow.steps.batch_writer import (
    DatabaseBatchWriter,
    PreparedBatch,
    plan_table_conversion,
    write_to_file,
)
from packtrain_flow.steps.setting_checks import get_location_key, reject_inapplicable_keys
from packtrain_sql.arrow.write_tags import allow_rounding, allows_rounding, tag_rounding

# A database is idle between two writes, so the batches queued meanwhile are written as one.
_BACKLOG_BYTES = 12 << 20
# A streaming session has no such pause, and needs only enough prepared batches to stay busy.
_STREAM_BACKLOG_BYTES = 1 << 20
_STREAM_PREFETCH_COUNT = 3


class Write(StepType, WriteFile):
    """Writes to a `file`, a `table` or an object `variable`, and emits the rows that it wrote."""

    short_form = "file"
    dispositions = ("fail", "redirect")
    has_side_effects = True

    connection: Text | None = None
    table: Text | None = None
    variable: str | None = None
    columns: NonEmptyNameMapping | None = None
    mode: Literal["append", "replace", "upsert"] | None = None
    keys: Names = ()
    create: bool = False
    autocommit: bool = False
    by_position: bool = False
    identity: Literal["keep", "generate"] | None = None
    default_for_null: bool = False
    unique: Names = ()
    types: dict[str, Type] = Field(default_factory=dict)
    """The declared types of input columns, for a lenient conversion to text."""

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        target_key = get_location_key(self, "file", "table", "variable")
        keys_by_target = {
            "file": {*WriteFile.model_fields, "types", "unique"},
            "table": {
                *Notation.model_fields,
                "autocommit",
                "by_position",
                "connection",
                "create",
                "default_for_null",
                "identity",
                "keys",
                "types",
            },
            "variable": {"unique"},
        }
        reject_inapplicable_keys(self, target_key, {"columns", "mode"} | keys_by_target[target_key])
        if self.mode == "upsert" and not self.keys:
            raise ValueError("an upsert needs a 'table' and its 'keys'")
        if self.mode == "upsert" and (self.identity or self.default_for_null):
            raise ValueError("an upsert takes neither 'identity' nor 'default_for_null'")
        if self.types and not self.lenient:
            raise ValueError("'types' needs lenient: true")
        if self.keys and self.mode != "upsert" and not self.create:
            raise ValueError("'keys' needs mode: upsert or create: true")
        return self

    def get_write_connection(self) -> tuple[str, bool] | None:
        if not self.connection:
            return None
        return self.connection, self.autocommit

    async def check_without_inputs(self, context: StepContext) -> None:
        if self.connection and self.table and not self.create:
            database = await context.get_database(self.connection)
            table_schema = await database.get_table_schema(self.table)
            if self.columns and not self.by_position:
                find_fields(table_schema, self.columns, f"table {self.table}")

    def resolve_declared_types(self, input_schema: pa.Schema) -> dict[str, DataType]:
        """Return `types`, keyed by the exact column names of `input_schema`."""
        names = [field.name for field in find_fields(input_schema, self.types, "types")]
        return dict(zip(names, self.types.values(), strict=True))

    async def plan(self, context: StepContext) -> StepPlan:
        mapping = self.columns or {name: name for name in context.input_schema.names}
        sources: dict[str, pa.Field] = {}
        for name, source_name in mapping.items():
            with context.collect_errors():
                sources[name] = find_field(context.input_schema, source_name)
        if self.connection and self.table:
            database = await context.get_database(self.connection)
            return await _TableWriter(self, context, database, self.table).plan(sources)
        context.raise_collected_errors()
        projection = _Projection(self, context.input_schema, sources)
        if self.file is None:
            return self._plan_variable(context, self.variable or "", projection)
        return await self._plan_file(context, self.file, projection)

    async def _plan_file(
        self, context: StepContext, file: str, projection: _Projection
    ) -> StepPlan:
        path = context.task_context.locate(file)
        append = self.mode == "append"
        writer = await context.run_in_thread(
            lambda: prepare_writer(path, projection.schema, self, append=append)
        )

        def write_batch(batch: Batch) -> OutputBatches:
            rows, errors = projection.apply(batch)
            write_to_file(writer, rows, errors, stop_at_first_error=context.on_error == "fail")
            return context.apply_disposition(batch, batch, errors)

        async def run() -> None:
            staged_path = await context.task_context.stage_file(
                path, append=append, header=writer.header_size, merge=writer.merge_function
            )
            context.resources.register(writer.close, writer.interrupt)
            await context.run_in_thread(writer.open, staged_path)
            await context.process_input(write_batch)
            await context.run_in_thread(writer.finish)

        outputs = context.get_passthrough_outputs()
        return StepPlan(outputs, run, required_columns=projection.source_names)

    def _plan_variable(self, context: StepContext, name: str, projection: _Projection) -> StepPlan:
        variables = context.task_context.variables
        variables.check(name)
        records: list[Any] = []

        def collect_records(batch: Batch) -> OutputBatches:
            rows, errors = projection.apply(batch)
            if errors:
                rows = rows.filter(errors.reasons.is_null())
            records.extend(to_records(rows))
            return context.apply_disposition(batch, batch, errors)

        def append_records(current_value: Any) -> list[Any]:
            existing_records = current_value or []
            if not isinstance(existing_records, list):
                raise TaskError(f"cannot append to {name}, whose value is not a list of rows")
            return existing_records + records

        async def run() -> None:
            await context.process_input(collect_records)
            if self.mode == "append":
                await context.run_in_thread(variables.update, name, append_records)
            else:
                await context.run_in_thread(variables.__setitem__, name, records)

        outputs = context.get_passthrough_outputs()
        return StepPlan(outputs, run, required_columns=projection.source_names)


class _Projection:
    """Builds the rows for a file or a variable. `sources` maps its column names to input fields."""

    def __init__(
        self, settings: Write, input_schema: pa.Schema, sources: Mapping[str, pa.Field]
    ) -> None:
        self.schema = create_schema(copy_field(field, name) for name, field in sources.items())
        self.source_names = [field.name for field in sources.values()]
        self._text_conversions: list[ColumnConversion] = []
        declared_types = settings.resolve_declared_types(input_schema)
        if settings.lenient:
            self.schema = pa.schema(dict.fromkeys(sources, pa.string()))
            for name, field in sources.items():
                source_type = declared_types.get(field.name)
                self._text_conversions.append(
                    plan_conversion(field, name, types.STRING, settings, source_type=source_type)
                )
        unique_fields = find_fields(self.schema, settings.unique, "unique")
        unique_names = [sources[field.name].name for field in unique_fields]
        self._duplicate_keys = DuplicateKeyDetector(unique_names)

    def apply(self, batch: Batch) -> tuple[pa.RecordBatch, RowErrors]:
        """Return the rows of `batch` in `schema`, and errors for those that violate `unique`."""
        if self._text_conversions:
            rows = pa.record_batch(convert_columns_or_raise(batch.rows, self._text_conversions))
        else:
            columns = [batch.rows[name] for name in self.source_names]
            rows = pa.record_batch(columns, schema=self.schema)
        return rows, self._duplicate_keys.find_duplicates(batch.rows)


class _TableWriter:
    """Plans and runs a `write` step whose target is `table` in `database`."""

    def __init__(
        self, settings: Write, context: StepContext, database: Database, table: str
    ) -> None:
        self._settings = settings
        self._context = context
        self._database = database
        self._session = database.session
        self._table = table
        self._conversions: list[ColumnConversion] = []
        self._sources: Mapping[str, pa.Field] = {}
        self._key_names: list[str] = []
        self._schema_to_create: pa.Schema | None = None
        self._inserter = TableInserter(database.session, table)

    async def plan(self, sources: Mapping[str, pa.Field]) -> StepPlan:
        """Return the step's plan. `sources` maps the table's column names to input fields."""
        settings = self._settings
        if settings.create and await self._session.table_schema(self._table) is None:
            table_schema = create_schema(copy_field(field, name) for name, field in sources.items())
            self._schema_to_create = table_schema
        else:
            table_schema = await self._database.get_table_schema(self._table)
        if settings.by_position:
            if len(sources) != len(table_schema):
                raise TaskError(
                    f"table {self._table} has {len(table_schema)} columns, "
                    f"but the rows have {len(sources)}"
                )
            sources = dict(zip(table_schema.names, sources.values(), strict=True))
        self._sources = sources
        self._plan_conversions(table_schema)
        written_schema = create_schema(
            (conversion.target_name, pa.null()) for conversion in self._conversions
        )
        key_fields = find_fields(written_schema, settings.keys, "keys")
        self._key_names = [field.name for field in key_fields]
        is_created = self._schema_to_create is not None
        await self._session.check_write(self._table, written_schema.names, create=is_created)
        lock = None
        if settings.mode == "replace" or is_created:
            lock = TableLock(self._session, self._table)
        outputs = self._context.get_passthrough_outputs()
        source_names = [field.name for field in sources.values()]
        return StepPlan(
            outputs, self._run, self._prepare_table, lock=lock, required_columns=source_names
        )

    def _plan_conversions(self, table_schema: pa.Schema) -> None:
        self._conversions = []
        declared_types = self._settings.resolve_declared_types(self._context.input_schema)
        for name, source in self._sources.items():
            with self._context.collect_errors(f"table {self._table}"):
                if not match_names(table_schema.names, name) and not self._settings.columns:
                    hint = "list the 'columns' to write, or add it to the table"
                    raise TaskError(
                        f"{format_unknown_name('column', name, table_schema.names)} ({hint})"
                    )
                column = find_field(table_schema, name)
                source_type = declared_types.get(source.name)
                conversion = plan_table_conversion(source, column, self._settings, source_type)
                self._conversions.append(conversion)
        self._context.raise_collected_errors()

    async def _prepare_table(self) -> None:
        """Create the table if it is missing, or else empty it for mode "replace"."""
        session = self._session
        settings = self._settings
        was_missing = self._schema_to_create is not None
        # Another step or flow may have created the table since it was planned.
        if was_missing and await session.table_schema(self._table) is None:
            await session.create_table(self._table, self._schema_to_create, self._key_names)
        elif settings.mode == "replace":
            if was_missing:  # the runner could lock only its name
                await session.lock_table(self._table)
            await session.delete_all_rows(self._table)
        if was_missing:  # the database may have no exact equivalent of a source's type
            self._plan_conversions(await self._database.get_table_schema(self._table))
        names = [conversion.target_name for conversion in self._conversions]
        await self._inserter.configure(names, settings.identity, settings.default_for_null)

    async def _run(self) -> None:
        """Write the input, and convert the next batches while the database is busy."""
        writer = DatabaseBatchWriter(self._context, self._create_row_writer())
        if self._session.supports_streaming and self._settings.mode != "upsert":
            batches = self._prepare_batches(_STREAM_BACKLOG_BYTES)
            await consume_with_prefetch(batches, _STREAM_PREFETCH_COUNT, writer.stream_batches)
            return

        async def write_next_batch(ready_batches: Iterator[PreparedBatch]) -> None:
            await writer.write_batch(next(ready_batches))

        await consume_with_prefetch(self._prepare_batches(_BACKLOG_BYTES), 1, write_next_batch)

    async def _prepare_batches(self, backlog_bytes: int) -> AsyncIterator[PreparedBatch]:
        async for backlog in self._context.inputs[0].iterate_backlogs(backlog_bytes):
            yield await self._context.run_in_thread(self._convert_backlog, backlog)

    def _convert_backlog(self, backlog: list[Batch]) -> PreparedBatch:
        batch = Batch.concatenate(backlog)
        backlog.clear()  # otherwise the rows would be in memory twice
        columns, errors = convert_columns(batch.rows, self._conversions)
        fields = []
        for conversion in self._conversions:
            field = pa.field(conversion.target_name, columns[conversion.target_name].type)
            source = self._context.input_schema.field(conversion.source_name)
            if conversion.target_type == types.OBJECT:  # the session converts it by its tags
                field = copy_field(source, field.name)
            elif allows_rounding(source):
                field = tag_rounding(field)
            fields.append(field)
        rows = pa.record_batch(list(columns.values()), schema=pa.schema(fields))
        if self._settings.lenient:
            rows = allow_rounding(rows)
        return PreparedBatch(batch, rows, errors)

    def _create_row_writer(self) -> RowWriter:
        if self._settings.mode == "upsert":
            return RowWriter(self._database, self._upsert_rows)
        return RowWriter(self._database, self._inserter.insert, self._inserter.insert_valid_rows)

    async def _upsert_rows(self, rows: pa.RecordBatch) -> None:
        await self._session.upsert(self._table, rows, self._key_names)
