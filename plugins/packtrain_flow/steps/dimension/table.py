"""The table of a slowly changing dimension: reads its versions, and writes members' changes."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, types
from packtrain_flow.data.batch import RowError
from packtrain_flow.data.columns import create_schema
from packtrain_flow.data.type_conversion import ColumnConversion, convert_columns_or_raise
from packtrain_flow.database.sessions import Database
from packtrain_flow.execution.flow_resources import FlowResources
from packtrain_flow.files import to_data_type
from packtrain_flow.steps.dimension.member_history import (
    HistoryChanges,
    Versions,
    find_first_indices,
)
from packtrain_flow.steps.dimension.member_keys import number_keys
from packtrain_sql.arrow.logical_types import is_placeholder
from packtrain_sql.arrow.precise_times import to_python_values
from packtrain_sql.arrow.scalars import make_null_scalar, to_arrow_array, to_int_scalar
from packtrain_sql.arrow.write_tags import allow_rounding
from packtrain_sql.script.sql_builder import NullOrAfter
from packtrain_sql.session.interface import TextNormalization

_TIME_TYPE = pa.timestamp("us")


class _Update(NamedTuple):
    """The arguments of `SqlSession.update_rows` that vary."""

    rows: pa.RecordBatch
    condition: NullOrAfter | None


class DimensionColumns(NamedTuple):
    """The columns of a dimension table by role, each with the type in which it is compared."""

    keys: list[ColumnConversion]
    type1: list[ColumnConversion]
    type2: list[ColumnConversion]
    start: pa.Field | None
    end: pa.Field | None
    current: pa.Field | None
    normalizations: Mapping[str, TextNormalization]
    """How the database normalizes stored text, by column name."""

    @property
    def conversions(self) -> list[ColumnConversion]:
        return [*self.keys, *self.type1, *self.type2]

    @property
    def has_collated_key(self) -> bool:
        """True if only the database can determine whether two keys are equal."""
        kinds = (self.normalizations.get(key.target_name) for key in self.keys)
        return any(kind in ("collated", "parsed") for kind in kinds)

    def normalize_values(self, columns: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """Return the key, type 1 and type 2 `columns` in a form that storing does not change."""
        conversions = [
            ColumnConversion(conversion.target_name, conversion.target_name, conversion.target_type)
            for conversion in self.conversions
        ]
        values = convert_columns_or_raise(pa.record_batch(dict(columns)), conversions)
        for name, column in values.items():
            match self.normalizations.get(name):
                case "padded":
                    values[name] = pc.utf8_rtrim(column, " ")
                case "uuid":
                    texts = [text and _normalize_uuid(text) for text in column.to_pylist()]
                    values[name] = to_arrow_array(texts, pa.string())
        return pa.record_batch(values)


class DimensionTable:
    """The table `name` of `database`. An open version ends at NULL, or at `open_end` if set.

    With `rounds_periods`, the database may round `from` and `to` to the precision of their columns.
    """

    def __init__(
        self,
        database: Database,
        name: str,
        columns: DimensionColumns,
        open_end: date | None,
        *,
        rounds_periods: bool,
    ) -> None:
        self._rounds_periods = rounds_periods
        self.columns = columns
        self._database = database
        self._name = name
        self._open_end = datetime.combine(open_end, time()) if open_end else None
        self._period_fields = [field for field in (columns.start, columns.end) if field is not None]
        self.key_names = _get_target_names(columns.keys)
        self.type1_names = _get_target_names(columns.type1)
        self.type2_names = _get_target_names(columns.type2)
        # The types of the columns `from`, `to` and `current`, as far as the table has them.
        self._validity_conversions = [
            _plan_storage(field, types.DATETIME) for field in self._period_fields
        ]
        if columns.current is not None:
            self._validity_conversions.append(_plan_storage(columns.current, types.I4))
        # This rejects a column that has two roles.
        names = _get_target_names(columns.conversions + self._validity_conversions)
        create_schema((column, pa.null()) for column in names)

    @property
    def has_date_period(self) -> bool:
        """True if `from` or `to` is a date column, which cannot store a time of day."""
        return any(pa.types.is_date(field.type) for field in self._period_fields)

    @property
    def now_expression(self) -> str:
        """The default for `effective`. It is in UTC for a column with a time zone."""
        if self.has_date_period:
            return "(DT_DBDATE)GETDATE()"
        if any(getattr(field.type, "tz", None) for field in self._period_fields):
            return "GETUTCDATE()"
        return "GETDATE()"

    async def unify_equal_keys(
        self, keys: pa.RecordBatch, resources: FlowResources
    ) -> pa.RecordBatch:
        """Replace each of `keys` by the first one that the table equates with it."""

        def find_distinct_keys() -> tuple[pa.Array, pa.RecordBatch]:
            numbers, count = number_keys(keys)
            return numbers, keys.take(find_first_indices(numbers, count))

        numbers, distinct_keys = await resources.run_in_thread(find_distinct_keys)
        async with self._database.lock:
            first_indices = await self._database.session.group_equal_keys(self._name, distinct_keys)
        return await resources.run_in_thread(
            lambda: distinct_keys.take(to_arrow_array(first_indices).take(numbers))
        )

    def to_input_rows(self, columns: Mapping[str, pa.Array], times: pa.Array) -> Versions:
        """Return the input rows that have `columns` and are effective at `times`."""
        members = pa.nulls(len(times), pa.int64())
        ends = pa.nulls(len(times), _TIME_TYPE)
        return Versions(members, times, ends, self.columns.normalize_values(columns))

    def to_stored_versions(self, rows: pa.RecordBatch) -> Versions:
        """Return the table's `rows` as versions."""
        starts = ends = pa.nulls(len(rows), _TIME_TYPE)
        if self._period_fields:
            conversions = [
                ColumnConversion(field.name, field.name, types.DATETIME)
                for field in self._period_fields
            ]
            starts, ends = convert_columns_or_raise(rows, conversions).values()
        if self._open_end:
            is_open = pc.greater_equal(ends, _to_time_scalar(self._open_end))
            ends = pc.if_else(is_open, make_null_scalar(_TIME_TYPE), ends)
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        starts = starts.fill_null(_to_time_scalar(datetime.min))
        return self.to_input_rows(columns, starts)._replace(ends=ends)

    async def write_changes(
        self,
        changes: HistoryChanges,
        members: pa.Array,
        resources: FlowResources,
        *,
        stop_at_first_error: bool,
    ) -> dict[int, RowError]:
        """Write the `changes` of the sorted `members`. Return the errors by index in `members`."""
        session = self._database.session

        async def write_members(member_slice: pa.Array) -> None:
            selected = HistoryChanges(*(_slice_by_member(rows, member_slice) for rows in changes))
            for rows, condition in await resources.run_in_thread(self._build_updates, selected):
                await session.update_rows(self._name, rows, self.key_names, condition)
            new_rows = await resources.run_in_thread(self._build_new_rows, selected.new_versions)
            await session.insert(self._name, new_rows)

        return await self._database.write_valid_items(
            members, write_members, stop_at_first_error=stop_at_first_error
        )

    def _build_updates(self, changes: HistoryChanges) -> list[_Update]:
        updates = []
        if changes.type1_updates.row_count:
            rows = changes.type1_updates.values.select(self.key_names + self.type1_names)
            updates.append(_Update(rows, None))
        if changes.corrections.row_count:
            rows = changes.corrections.values.select(self.key_names + self.type2_names)
            updates.append(_Update(rows, self._build_open_condition()))
        if changes.expiries.row_count:
            expiries = changes.expiries
            # `to` may be less precise than `from`, whose value is checked by the insert.
            validity = allow_rounding(self._build_validity(expiries.starts, expiries.starts))
            keys = expiries.values.select(self.key_names)
            rows = _join_batches(keys, validity.remove_column(0))
            updates.append(_Update(rows, self._build_open_condition()))
        return updates

    def _build_open_condition(self) -> NullOrAfter:
        end_conversion = self._validity_conversions[1]
        name = end_conversion.target_name
        if not self._open_end:
            return NullOrAfter(name)
        # The previous day, since as text a date sorts before the same date with a time.
        threshold = pa.repeat(_to_time_scalar(self._open_end - timedelta(days=1)), 1)
        stored = convert_columns_or_raise(pa.record_batch({name: threshold}), [end_conversion])
        return NullOrAfter(name, to_python_values(stored[name])[0])

    def _build_new_rows(self, versions: Versions) -> pa.RecordBatch:
        if not self._period_fields:
            return versions.values
        validity = self._build_validity(versions.starts, versions.ends)
        if self._rounds_periods:
            validity = allow_rounding(validity)
        return _join_batches(versions.values, validity)

    def _build_validity(self, starts: pa.Array, ends: pa.Array) -> pa.RecordBatch:
        """Return the columns `from`, `to` and, if the table has it, `current`."""
        is_current = ends.is_null()
        if self._open_end:
            ends = ends.fill_null(_to_time_scalar(self._open_end))
        names = _get_target_names(self._validity_conversions)
        validity = pa.record_batch([starts, ends, is_current][: len(names)], names)
        return pa.record_batch(convert_columns_or_raise(validity, self._validity_conversions))


def _get_target_names(conversions: Iterable[ColumnConversion]) -> list[str]:
    return [conversion.target_name for conversion in conversions]


def _slice_by_member(rows: Versions, members: pa.Array) -> Versions:
    """Return the `rows` from the first to the last of `members`. Both are sorted by member."""
    start = bisect_left(rows.members, members[0].as_py(), key=int)
    stop = bisect_left(rows.members, members[-1].as_py() + 1, key=int)
    return Versions(*(part[start:stop] for part in rows))


def _join_batches(left: pa.RecordBatch, right: pa.RecordBatch) -> pa.RecordBatch:
    schema = pa.schema([*left.schema, *right.schema])
    return pa.record_batch(left.columns + right.columns, schema=schema)


def _to_time_scalar(value: datetime) -> pa.Scalar:
    microseconds = (value - datetime(1970, 1, 1)) // timedelta(microseconds=1)
    return to_int_scalar(microseconds).cast(_TIME_TYPE)


def _normalize_uuid(text: str) -> str:
    try:
        return str(UUID(text))
    except ValueError:
        return text  # the database rejects it


def _plan_storage(field: pa.Field, default_type: DataType) -> ColumnConversion:
    storage_type = default_type if is_placeholder(field) else to_data_type(field.type)
    return ColumnConversion(field.name, field.name, storage_type)
