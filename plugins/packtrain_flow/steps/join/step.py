"""The `join` step. The step's `input` is the left side, and `with` is the right side."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa

from packtrain.errors import TaskError
from packtrain_flow.conversion.to_text import is_number_type
from packtrain_flow.data.batch import Batch
from packtrain_flow.data.columns import (
    NameMapping,
    NonEmptyNameMapping,
    copy_field,
    find_common_type,
    find_field,
    find_fields,
    match_names,
    merge_fields,
)
from packtrain_flow.data.keys import KeyComparison, compares_as_in_sql
from packtrain_flow.execution.coroutines import run_concurrently
from packtrain_flow.execution.materialization import to_batch
from packtrain_flow.execution.queries import run_query
from packtrain_flow.execution.step_context import MAIN, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType, get_with_input
from packtrain_flow.steps.join.in_memory import InMemoryJoin
from packtrain_flow.steps.join.sides import JoinKey, JoinSide
from packtrain_flow.steps.sort_keys import SortSpec, SqlOrdering

_BACKLOG_BYTES = 16 << 20


class Join(StepType, KeyComparison):
    """Pairs each row of its input with every row of the input `with` that has the same key."""

    with_: str
    keys: NonEmptyNameMapping
    type: Literal["inner", "left", "right", "full"] = "inner"
    columns: NameMapping | None = None
    merge_keys: bool = True
    order: SortSpec | None = None

    @classmethod
    def get_extra_inputs(cls, raw_settings: Any) -> list[Any]:
        return get_with_input(raw_settings)

    @property
    def takes_right_keys(self) -> bool:
        """Whether a row that exists only on the right side takes its output key from there."""
        return self.type in ("right", "full") and self.merge_keys

    async def plan(self, context: StepContext) -> StepPlan:
        left_schema, right_schema = (queue.schema for queue in context.inputs)
        keys = self._find_keys(context, left_schema, right_schema)
        added_fields = self._find_added_fields(left_schema, right_schema, keys)
        output_fields = {field.name: copy_field(field) for field in left_schema}
        if self.takes_right_keys:
            for key in keys:
                output_fields[key.left.name] = merge_fields(key.left.name, [key.left, key.right])
        for name, field in added_fields.items():
            output_fields[name] = copy_field(field, name)
        schema = pa.schema(output_fields.values())
        left_names = [key.left.name for key in keys]
        if self.order:
            left_names += SqlOrdering(self.order, context, left_schema, str).column_names
        right_names = [key.right.name for key in keys]
        # Pruning follows a column by its name, so it cannot follow a renamed one.
        right_names += [field.name for name, field in added_fields.items() if field.name != name]

        async def run() -> None:
            used_schema = context.prune_schema(schema, left_names)
            await _JoinRun(self, context, keys, added_fields, used_schema).run()

        return StepPlan({MAIN: schema}, run, required_columns=left_names + right_names)

    def _find_keys(
        self, context: StepContext, left_schema: pa.Schema, right_schema: pa.Schema
    ) -> list[JoinKey]:
        keys: list[JoinKey] = []
        # This is longer than the name of any column, so it cannot collide.
        names = [*left_schema.names, *right_schema.names, *(self.columns or ())]
        prefix = "#" * max(map(len, names))
        # A failed conversion yields NULL, which must not be emitted, sorted or matched.
        needs_key_values = self.takes_right_keys or self.order is not None or self.match_nulls
        for left_name, right_name in self.keys.items():
            with context.collect_errors():
                left_field = find_field(left_schema, left_name)
                right_field = find_field(right_schema, right_name, self.with_)
                common_type = find_common_type([left_field, right_field])
                # A number that the other side's type lacks equals none of its values.
                must_convert = needs_key_values or not is_number_type(common_type)
                operand_name = f"{prefix}{len(keys)}"
                keys.append(
                    JoinKey(left_field, right_field, common_type, operand_name, must_convert)
                )
        context.raise_collected_errors()
        return keys

    def _find_added_fields(
        self, left_schema: pa.Schema, right_schema: pa.Schema, keys: Sequence[JoinKey]
    ) -> dict[str, pa.Field]:
        """Return the fields of `right_schema` that the step adds, by output name."""
        mapping = self.columns
        if mapping is None:
            key_names = {key.right.name for key in keys}
            mapping = {name: name for name in right_schema.names if name not in key_names}
        conflicts = [name for name in mapping if match_names(left_schema.names, name)]
        if conflicts:
            raise TaskError(
                f"both inputs have {', '.join(map(repr, conflicts))}; list the 'columns' to take "
                f"from '{self.with_}', as {{new name: its name}}"
            )
        fields = find_fields(right_schema, mapping.values(), self.with_)
        return dict(zip(mapping, fields, strict=True))


class _JoinRun:
    """Emits the columns of `schema`: as a stream if the right side fits in memory, else by SQL."""

    def __init__(
        self,
        settings: Join,
        context: StepContext,
        keys: Sequence[JoinKey],
        added_fields: Mapping[str, pa.Field],
        schema: pa.Schema,
    ) -> None:
        self._settings = settings
        self._context = context
        self._keys = keys
        self._schema = schema
        used_names = set(schema.names)
        self._added_fields = {
            name: field for name, field in added_fields.items() if name in used_names
        }
        self._left_fields = [field for field in context.input_schema if field.name in used_names]
        right_fields = [*(key.right for key in keys), *self._added_fields.values()]
        self._left = JoinSide(context, self._left_fields, [(key.left, key) for key in keys])
        self._right = JoinSide(context, right_fields, [(key.right, key) for key in keys])
        self._is_streaming = False

    async def run(self) -> None:
        context = self._context
        left_backlogs = context.inputs[0].iterate_backlogs(_BACKLOG_BYTES)
        await run_concurrently(self._buffer_right(), self._buffer_left(left_backlogs))
        if self._is_streaming:
            await self._stream_left(left_backlogs)
        else:
            tables = {"l": self._left.buffer, "r": self._right.buffer}
            async for rows in run_query(context, self._build_query(), tables, self._schema.types):
                await context.emit({MAIN: to_batch(rows, self._schema)})
        for side in (self._left, self._right):
            await context.run_in_thread(side.buffer.close)

    async def _buffer_right(self) -> None:
        async for batch in self._context.inputs[1]:
            await self._context.run_in_thread(self._right.add_batches, [batch])
        self._is_streaming = (
            self._context.is_optimized
            and self._right.buffer.can_concatenate
            and self._settings.type in ("inner", "left")
            and self._settings.order is None
            and all(compares_as_in_sql(key.common_type) for key in self._keys)
        )

    async def _buffer_left(self, backlogs: AsyncIterator[list[Batch]]) -> None:
        """Buffer `backlogs` until they can be streamed, since the sides may share a source."""
        async for backlog in backlogs:
            await self._context.run_in_thread(self._left.add_batches, backlog)
            if self._is_streaming:
                return

    async def _stream_left(self, backlogs: AsyncIterator[list[Batch]]) -> None:
        context = self._context
        join = await context.run_in_thread(self._index_right)

        async def emit_joined(batches: list[Batch]) -> None:
            async for joined in context.resources.iterate_in_thread(join.join_batches(batches)):
                await context.emit({MAIN: joined})

        async for batch in self._left.buffer.replay():
            await emit_joined([batch])
        await context.run_in_thread(self._left.buffer.close)
        async for backlog in backlogs:
            converted_batches = map(self._left.add_operands, backlog)
            await emit_joined(await context.run_in_thread(list, converted_batches))

    def _index_right(self) -> InMemoryJoin:
        return InMemoryJoin(
            self._left,
            self._right,
            self._settings,
            self._added_fields,
            self._schema,
            keeps_unmatched=self._settings.type == "left",
        )

    def _build_query(self) -> str:
        """Return the SQL that joins the left buffer as `l` with the right buffer as `r`."""
        settings = self._settings
        left = self._left.buffer
        right = self._right.buffer
        output_sql = {
            field.name: f"l.{left.get_sql_name(field.name)}" for field in self._left_fields
        }
        sort_sql = dict(output_sql)
        operator = "IS NOT DISTINCT FROM" if settings.match_nulls else "="
        conditions = []
        operands = zip(self._left.operand_names, self._right.operand_names, strict=True)
        for key, (left_name, right_name) in zip(self._keys, operands, strict=True):
            left_sql = f"l.{left.get_sql_name(left_name)}"
            right_sql = f"r.{right.get_sql_name(right_name)}"
            left_operand = self._normalize_key_sql(left_sql, key.common_type)
            right_operand = self._normalize_key_sql(right_sql, key.common_type)
            conditions.append(f"{left_operand} {operator} {right_operand}")
            sort_sql[key.left.name] = f"coalesce({left_sql}, {right_sql})"
            if settings.takes_right_keys:
                output_sql[key.left.name] = sort_sql[key.left.name]
        for name, field in self._added_fields.items():
            output_sql[name] = f"r.{right.get_sql_name(field.name)}"
        order_terms = ["l.position NULLS LAST", "r.position"]
        if settings.order:
            schema = self._context.input_schema
            ordering = SqlOrdering(settings.order, self._context, schema, sort_sql.__getitem__)
            order_terms = ordering.terms + order_terms
        return (
            f"SELECT {', '.join(output_sql.values())}, coalesce(l.origin, r.origin) "
            f"FROM l {settings.type} JOIN r ON {' AND '.join(conditions)} "
            f"ORDER BY {', '.join(order_terms)}"
        )

    def _normalize_key_sql(self, sql: str, key_type: pa.DataType) -> str:
        if pa.types.is_string(key_type):
            if self._settings.ignore_trailing_spaces:
                sql = f"rtrim({sql}, ' ')"
            if self._settings.ignore_case:
                sql = f"lower({sql})"
        return sql
