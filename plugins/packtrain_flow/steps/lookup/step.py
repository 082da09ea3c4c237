"""The `lookup` step."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Self

import pyarrow as pa
from pydantic import Field, model_validator

from packtrain.errors import TaskError
from packtrain.expressions import DataType, Family, types
from packtrain.model import Settings
from packtrain_flow.conversion.array_builders import join_text
from packtrain_flow.data.array_conversion import convert_array
from packtrain_flow.data.batch import Batch, RowErrors
from packtrain_flow.data.columns import (
    NameMapping,
    NonEmptyNames,
    extend_schema,
    find_field,
    find_fields,
    format_type,
    normalize_type,
    resolve_output_name,
)
from packtrain_flow.data.keys import format_keys
from packtrain_flow.data.python_rows import to_python_column, to_record_batch, to_table
from packtrain_flow.data.type_conversion import ColumnConversion, convert_columns_or_raise
from packtrain_flow.database.sessions import Query, TableSource
from packtrain_flow.execution.coroutines import run_concurrently
from packtrain_flow.execution.materialization import buffer_until
from packtrain_flow.execution.step_context import MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType, get_raw_setting, get_with_input
from packtrain_flow.files import Disposition, to_data_type
from packtrain_flow.steps.lookup.key_index import FirstRowIndex, PeriodIndex
from packtrain_flow.steps.lookup.reference_table import ReferenceSettings, ReferenceTable
from packtrain_flow.steps.setting_checks import get_location_key
from packtrain_sql.arrow.precise_times import (
    format_precise_times,
    has_nanoseconds,
)

MISSES = "misses"

# Arrow hashes the reference again for each search, so queued batches share one search.
_BACKLOG_BYTES = 10 << 20


class AsOf(Settings):
    """Matches the reference row where `from` <= `date` < `to`. A NULL limit is unbounded."""

    date: str
    from_: str
    to: str | None = None


class Lookup(StepType, ReferenceSettings):
    """Adds columns from the reference row that has each row's key."""

    dispositions = ("fail", "redirect")

    with_: str | None = None
    keys: NameMapping = Field(default_factory=dict)
    for_each: NonEmptyNames | None = None
    columns: NameMapping = Field(default_factory=dict)
    as_of: AsOf | None = None
    on_miss: Disposition = "fail"
    on_duplicate: Literal["warn", "fail", "ignore"] = "warn"

    @model_validator(mode="after")
    def _validate_reference(self) -> Self:
        database_keys = self.model_fields_set & {*TableSource.model_fields, "for_each"}
        if self.with_ is None:
            get_location_key(self, "table", "query")
        elif database_keys:
            raise ValueError(f"'{min(database_keys)}' cannot be used together with 'with'")
        if self.for_each is None and not self.keys:
            raise ValueError("'keys' is required")
        if self.for_each and (self.keys or self.as_of or self.parameters or not self.query):
            raise ValueError("'for_each' needs a 'query', and no 'keys', 'as_of' or 'parameters'")
        return self

    @classmethod
    def get_extra_inputs(cls, raw_settings: Any) -> list[Any]:
        return get_with_input(raw_settings)

    @classmethod
    def get_outputs(cls, raw_settings: Any) -> Mapping[str, bool]:
        on_miss = get_raw_setting(raw_settings, "on_miss") or "fail"
        if on_miss in ("fail", "ignore"):
            return {MAIN: False}
        return {MAIN: False, MISSES: on_miss == "redirect"}

    @property
    def period_names(self) -> list[str]:
        """The reference columns that `as_of` names as `from` and `to`."""
        if not self.as_of:
            return []
        return [name for name in (self.as_of.from_, self.as_of.to) if name]

    @property
    def label(self) -> str:
        return f"'{self.with_}'" if self.with_ else super().label

    async def check_without_inputs(self, context: StepContext) -> None:
        if not self.with_:
            await self._prepare_query(context)

    async def _prepare_query(self, context: StepContext) -> Query:
        database = await context.get_database(self.connection or "")
        source = self
        if self.for_each:  # NULL parameters are sufficient to obtain the schema
            source = self.model_copy(update={"parameters": (None,) * len(self.for_each)})
        names = [*self.keys.values(), *self.columns.values(), *self.period_names, *self.types]
        return await database.prepare_query(source, names)

    async def plan(self, context: StepContext) -> StepPlan:
        input_names = [*self.keys, *(self.for_each or ())]
        if self.as_of:
            input_names.append(self.as_of.date)
        with context.collect_errors():
            find_fields(context.input_schema, input_names)
        query = None
        if not self.with_:
            with context.collect_errors():
                query = await self._prepare_query(context)
        context.raise_collected_errors()
        reference_schema = query.schema if query else context.inputs[1].schema
        matcher = _Matcher(self, context, reference_schema)
        outputs = context.get_passthrough_outputs()
        outputs |= {MAIN: matcher.schema, MISSES: context.input_schema}
        names = matcher.search_names
        if query is None:
            run = partial(_match_against_input, context, matcher)
            return StepPlan(outputs, run, required_columns=names + reference_schema.names)
        if self.for_each is not None:
            run = partial(self._query_for_each_row, context, matcher)
            return StepPlan(outputs, run, required_columns=names)
        run = partial(_match_against_query, context, matcher, query)
        return StepPlan(outputs, run, query=query, required_columns=names)

    async def _query_for_each_row(self, context: StepContext, matcher: _Matcher) -> None:
        """Run `query` once for each distinct set of `for_each` values in a batch."""
        database = await context.get_database(self.connection or "")
        fields = find_fields(context.input_schema, self.for_each or ())
        async for batch in context.inputs[0]:
            columns = [to_python_column(batch.rows[field.name], field.name) for field in fields]
            parameter_rows = list(zip(*columns, strict=True))
            reference_rows: list[dict[str, Any]] = []
            index_by_parameters: dict[tuple[Any, ...], int] = {}
            for parameters in dict.fromkeys(parameter_rows):
                async with database.lock:
                    result = await database.session.execute(self.query or "", parameters)
                row_count = len(result.values)
                if row_count > 1 and self.on_duplicate == "fail":
                    origin = batch.origins[parameter_rows.index(parameters)].as_py()
                    location = context.origins.describe(origin)
                    raise TaskError(f"{location}: the query returned {row_count:,} rows, not one")
                if row_count:
                    index_by_parameters[parameters] = len(reference_rows)
                    reference_rows.append(dict(zip(result.columns, result.values[0], strict=True)))
            indices = pa.array(map(index_by_parameters.get, parameter_rows), pa.int64())
            await context.emit(
                await context.run_in_thread(matcher.route_fetched, batch, reference_rows, indices)
            )


async def _match_against_query(context: StepContext, matcher: _Matcher, query: Query) -> None:
    await context.run_in_thread(matcher.load, await query.fetch_all(context.run_in_thread))
    async for backlog in context.inputs[0].iterate_backlogs(_BACKLOG_BYTES):
        await _match_batches(context, matcher, backlog)


async def _match_against_input(context: StepContext, matcher: _Matcher) -> None:
    """Buffer the main input until the reference is loaded, since the two may share a source."""
    main_input, reference_input = context.inputs
    is_loaded = asyncio.Event()

    async def load_reference() -> None:
        batches = [batch async for batch in reference_input]
        if not batches:
            batches.append(Batch.create_empty(reference_input.schema))
        await context.run_in_thread(lambda: matcher.load(Batch.concatenate(batches).rows))
        is_loaded.set()

    async def match_rows() -> None:
        schema = context.prune_schema(main_input.schema, matcher.search_names)
        async for batch in buffer_until(context, is_loaded, main_input, schema):
            await _match_batches(context, matcher, [batch])

    await run_concurrently(load_reference(), match_rows())


async def _match_batches(context: StepContext, matcher: _Matcher, batches: list[Batch]) -> None:
    for outputs in await context.run_in_thread(matcher.route_batches, batches):
        await context.emit(outputs)


class _Matcher:
    """Finds the reference row for each input row, and adds its columns. The methods block."""

    _row_index: FirstRowIndex | PeriodIndex

    def __init__(self, settings: Lookup, context: StepContext, source_schema: pa.Schema) -> None:
        self._settings = settings
        self._context = context
        self._reference = ReferenceTable(settings, source_schema)
        input_schema = context.input_schema
        reference_schema = self._reference.schema
        for input_name, reference_name in settings.keys.items():
            with context.collect_errors():
                input_field = find_field(input_schema, input_name)
                self._reference.add_key(input_field, find_field(reference_schema, reference_name))

        # The input columns that determine which reference row matches.
        self.search_names = [
            field.name for field in find_fields(input_schema, settings.for_each or ())
        ]
        self.search_names += [key.source_name for key in self._reference.input_keys]
        self._period_conversions: list[ColumnConversion] = []
        if settings.as_of:
            date_field = find_field(input_schema, settings.as_of.date)
            period_fields = find_fields(reference_schema, settings.period_names)
            timestamp_type = types.DATETIME
            if any(has_nanoseconds(field.type) for field in (date_field, *period_fields)):
                timestamp_type = timestamp_type._replace(scale=9)
            self._date_conversion = _plan_period_conversion(date_field, timestamp_type, Family.DATE)
            self.search_names.append(date_field.name)
            # A database may store its dates as text, as is common in SQLite.
            self._period_conversions = [
                _plan_period_conversion(field, timestamp_type, Family.DATE, Family.TEXT)
                for field in period_fields
            ]

        self._added_conversions = []
        self._added_columns: dict[str, pa.Array] = {}
        output_fields = {}
        added_fields = find_fields(reference_schema, settings.columns.values())
        for name, field in zip(settings.columns, added_fields, strict=True):
            output_name = resolve_output_name(input_schema, name)
            conversion = ColumnConversion(field.name, output_name, to_data_type(field.type))
            self._added_conversions.append(conversion)
            output_fields[output_name] = field.with_type(normalize_type(field.type))
        self.schema = extend_schema(input_schema, output_fields)

    def load(self, reference_rows: pa.RecordBatch) -> None:
        """Index `reference_rows`, and report duplicate keys as `on_duplicate` specifies."""
        reference_rows = self._reference.load(reference_rows)
        self._added_columns = convert_columns_or_raise(reference_rows, self._added_conversions)
        codes = self._reference.key_index.codes
        if self._period_conversions:
            limits = convert_columns_or_raise(reference_rows, self._period_conversions)
            self._row_index = PeriodIndex(codes, *map(_to_sortable, limits.values()))
        else:
            self._row_index = FirstRowIndex(codes)
        if len(self._row_index.duplicate_rows) and self._settings.on_duplicate != "ignore":
            self._report_duplicates(reference_rows, self._row_index.duplicate_rows)

    def _report_duplicates(self, reference_rows: pa.RecordBatch, indices: pa.Array) -> None:
        names = [key.source_name for key in self._reference.reference_keys]
        example = format_keys(reference_rows.take(indices[:1]), names)[0]
        noun = "key" if len(indices) == 1 else "keys"
        message = f"{self._settings.label} has {len(indices):,} duplicate {noun}, such as {example}"
        if self._settings.on_duplicate == "fail":
            raise TaskError(message)
        self._context.log_warning(f"{message}; the first is used")

    def route_batches(self, batches: list[Batch]) -> list[OutputBatches]:
        """Search the loaded reference for all `batches` at once, and route each of them."""
        names = list(dict.fromkeys(self.search_names))
        search_rows = pa.concat_batches([batch.rows.select(names) for batch in batches])
        indices = self._find_reference_rows(search_rows)
        results = []
        offset = 0
        for batch in batches:
            results.append(self._route_batch(batch, indices.slice(offset, len(batch))))
            offset += len(batch)
        return results

    def route_fetched(
        self, batch: Batch, reference_rows: list[dict[str, Any]], indices: pa.Array
    ) -> OutputBatches:
        """Route `batch`, given the `indices` of its rows' matches in `reference_rows`."""
        table = to_table(reference_rows, self._settings.label, self._reference.schema.names)
        typed_rows = self._reference.apply_declared_types(to_record_batch(table))
        self._added_columns = convert_columns_or_raise(typed_rows, self._added_conversions)
        return self._route_batch(batch, indices)

    def _route_batch(self, batch: Batch, indices: pa.Array) -> OutputBatches:
        columns = {name: values.take(indices) for name, values in self._added_columns.items()}
        result = batch.with_columns(self.schema, columns)
        if not indices.null_count or self._settings.on_miss == "ignore":
            return {MAIN: result}
        is_miss = indices.is_null()
        if self._settings.on_miss == "redirect":
            return {MAIN: result.filter(indices.is_valid()), MISSES: batch.filter(is_miss)}
        keys = format_keys(batch.rows, self.search_names)
        reasons = join_text(f"{self._settings.label} has no row for ", keys)
        errors = RowErrors().add_where(is_miss, self.search_names[0], reasons)
        return self._context.apply_disposition(batch, result, errors)

    def _find_reference_rows(self, input_rows: pa.RecordBatch) -> pa.Array:
        codes = self._reference.find_codes(input_rows)
        if isinstance(self._row_index, FirstRowIndex):
            return self._row_index.find(codes)
        dates = input_rows[self._date_conversion.source_name]
        timestamps = convert_array(dates, self._date_conversion.target_type).values
        return self._row_index.find(codes, _to_sortable(timestamps))


def _to_sortable(timestamps: pa.Array) -> pa.Array:
    """Return `timestamps` in a type that Arrow's search functions support, in the same order."""
    return format_precise_times(timestamps) if has_nanoseconds(timestamps.type) else timestamps


def _plan_period_conversion(
    field: pa.Field, timestamp_type: DataType, *allowed_families: Family
) -> ColumnConversion:
    if to_data_type(field.type).family not in allowed_families:
        raise TaskError(f"as_of needs dates, but '{field.name}' is {format_type(field.type)}")
    return ColumnConversion(field.name, field.name, timestamp_type)
