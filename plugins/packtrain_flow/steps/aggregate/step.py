"""The settings of the `aggregate` step, and their translation to SQL."""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Self

import pyarrow as pa
from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from packtrain.errors import TaskError, format_unknown_name
from packtrain.expressions import DataType, Expr, Family, compile_sql, get_sql_type, types
from packtrain_flow.data.columns import (
    ColumnSelector,
    Names,
    copy_field,
    create_schema,
    find_field,
    find_fields,
    format_type,
    select_text_columns,
)
from packtrain_flow.execution.materialization import SqlColumns
from packtrain_flow.execution.queries import Grouping
from packtrain_flow.execution.step_context import MAIN, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.files import to_arrow_type, to_data_type
from packtrain_flow.steps.aggregate.aggregation import (
    Aggregation,
    aggregate_in_parts,
    aggregate_in_sql,
)
from packtrain_flow.steps.aggregate.partial_groups import MERGE_FUNCTIONS, can_group_in_arrow
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type, tag_logical_type

_SQL_TEMPLATES = frozendict(
    count="count({})",
    count_distinct="count(DISTINCT {})",
    sum="sum({})",
    avg="avg({})",
    min="min({})",
    max="max({})",
    first="arg_min_null({}, position)",
    last="arg_max_null({}, position)",
)


class Measure(NamedTuple):
    """An aggregate `function` of one `column`, which is None for `count(*)`."""

    function: str
    column: str | None


def _parse_measure(raw_value: Any) -> Measure:
    if isinstance(raw_value, Measure):
        return raw_value
    match = re.fullmatch(r"(?is)\s*(\w+)\s*\(\s*(distinct\s+)?(.*?)\s*\)\s*", str(raw_value))
    if not match:
        raise ValueError("expected a function of one column, like sum(total) or count(*)")
    function = match[1].lower()
    if match[2]:
        function += "_distinct"
    if function not in _SQL_TEMPLATES:
        raise ValueError(format_unknown_name("function", function, _SQL_TEMPLATES))
    column = re.sub(r"(?s)^\[(.*)\]$", r"\1", match[3])
    if column not in ("", "*"):
        return Measure(function, column)
    if function != "count":
        raise ValueError(f"{function} needs a column")
    return Measure(function, None)


class Aggregate(StepType):
    """Emits one row for each group, sorted by `by`. As in SQL, only `count(*)` counts NULL."""

    by: Names = ()
    ignore_case: ColumnSelector = False
    columns: dict[
        str, Annotated[Measure, PlainValidator(_parse_measure), WithJsonSchema({"type": "string"})]
    ] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _require_a_column(self) -> Self:
        if not self.by and not self.columns:
            raise ValueError("expected 'by', 'columns' or both")
        return self

    async def plan(self, context: StepContext) -> StepPlan:
        aggregation = self._compile_aggregation(context, context.input_schema)
        row_sequence = context.create_row_sequence()

        async def run() -> None:
            with self._name_overflowing_columns():
                async for rows in self._compute_groups(context, aggregation):
                    await context.emit({MAIN: row_sequence.create_batch(rows)})

        input_names = aggregation.input_schema.names
        return StepPlan({MAIN: aggregation.schema}, run, required_columns=input_names)

    def _compute_groups(
        self, context: StepContext, aggregation: Aggregation
    ) -> AsyncIterator[pa.RecordBatch]:
        can_use_arrow = can_group_in_arrow(aggregation.keys, aggregation.measures)
        if not context.is_optimized or not can_use_arrow or aggregation.hidden_key_count:
            return aggregate_in_sql(context, aggregation)
        merge_columns = {
            name: Measure(MERGE_FUNCTIONS[measure.function], name)
            for name, measure in self.columns.items()
        }
        key_names = tuple(key.name for key in aggregation.keys)
        merge_step = Aggregate.model_construct(by=key_names, columns=merge_columns)
        merge = merge_step._compile_aggregation(context, aggregation.schema)
        return aggregate_in_parts(context, aggregation, merge)

    def _compile_aggregation(self, context: StepContext, input_schema: pa.Schema) -> Aggregation:
        measured_names = [measure.column for measure in self.columns.values() if measure.column]
        input_fields = find_fields(input_schema, [*self.by, *measured_names])
        if not input_fields:  # `count(*)` reads no column, so the first represents the rows
            input_fields = list(input_schema)[:1]
        table_schema = pa.schema({field.name: field for field in input_fields}.values())
        table = SqlColumns(table_schema)
        group_fields = input_fields[: len(self.by)]
        case_insensitive_names = select_text_columns(self.ignore_case, table.schema)
        keys = [_get_key_sql(table, field.name, case_insensitive_names) for field in group_fields]

        aggregates = []
        if case_insensitive_names:
            # The keys are lowercased, so the output takes the values of each group's first row.
            for field in group_fields:
                aggregates.append(_SQL_TEMPLATES["first"].format(table.get_sql_name(field.name)))
        hidden_key_count = len(aggregates)
        output_columns = list(map(copy_field, group_fields))
        for name, measure in self.columns.items():
            with context.collect_errors(f"column {name}"):
                sql, result_type = _compile_measure(name, measure, table, case_insensitive_names)
                aggregates.append(sql)
                output_columns.append(_create_measure_field(name, measure, result_type, table))
        schema = create_schema(output_columns)
        order_by = ", ".join(f"{number} NULLS FIRST" for number in range(1, len(keys) + 1))
        grouping = Grouping(keys, aggregates, order_by)
        measures = [
            (function, find_field(table_schema, column) if column else None)
            for function, column in self.columns.values()
        ]
        return Aggregation(table_schema, group_fields, measures, schema, grouping, hidden_key_count)

    @contextmanager
    def _name_overflowing_columns(self) -> Iterator[None]:
        """Add the candidate columns to the error for an overflow of DuckDB's own accumulator."""
        try:
            yield
        except TaskError as error:
            if not str(error).startswith("Out of Range Error"):
                raise
            names = [
                name for name, measure in self.columns.items() if measure.function in ("sum", "avg")
            ]
            raise TaskError(f"column {' or '.join(names)}: the sum overflows ({error})") from None


def _create_measure_field(
    name: str, measure: Measure, result_type: pa.DataType, table: SqlColumns
) -> pa.Field:
    """Return the output field of `measure`, with the tags that remain valid for its result."""
    field = pa.field(name, result_type)
    if measure.column is None or measure.function.startswith("count"):
        return field
    source = find_field(table.schema, measure.column)
    if measure.function not in ("sum", "avg"):
        return copy_field(source, name)
    if get_logical_type(source) is LogicalType.NUMERIC:
        return tag_logical_type(field, LogicalType.NUMERIC)
    return field


def _get_key_sql(table: SqlColumns, name: str, case_insensitive_names: list[str]) -> str:
    """Return the SQL expression by which values of the column `name` are compared."""
    column = table.get_sql_name(name)
    return f"lower({column})" if name in case_insensitive_names else column


def _compile_measure(
    name: str, measure: Measure, table: SqlColumns, case_insensitive_names: list[str]
) -> tuple[str, pa.DataType]:
    """Return the SQL expression and the result type of `measure`, the output column `name`."""
    if measure.column is None:
        return "count(*)", pa.int64()
    field = find_field(table.schema, measure.column)
    column = table.get_sql_name(field.name)
    if measure.function == "count_distinct":
        column = _get_key_sql(table, field.name, case_insensitive_names)
    sql = _SQL_TEMPLATES[measure.function].format(column)
    if measure.function.startswith("count"):
        return sql, pa.int64()
    if measure.function not in ("sum", "avg"):
        return sql, field.type
    source_type = to_data_type(field.type)
    if source_type.family is not Family.NUMBER:
        raise TaskError(
            f"{measure.function} needs numbers, but '{field.name}' is {format_type(field.type)}"
        )
    if not source_type.is_exact:
        is_integer_sum = source_type.is_integer and measure.function == "sum"
        result_type = types.I8 if is_integer_sum else types.R8
        sql = _add_overflow_guard(sql, name, column, result_type)
        return f"CAST({sql} AS {get_sql_type(result_type)})", to_arrow_type(result_type)
    sum_type = source_type._replace(precision=types.MAX_PRECISION)
    if measure.function == "sum":
        return _add_overflow_guard(sql, name, column, sum_type), to_arrow_type(sum_type)
    mean = Expr("total / count").check([sum_type, types.I8])
    mean_sql = compile_sql(mean, [f"sum({column})", f"nullif(count({column}), 0)"])
    if mean_sql is None:
        raise TaskError(f"'{field.name}' has too many decimals to average; convert it first")
    return mean_sql, to_arrow_type(mean.type)


def _add_overflow_guard(sql: str, name: str, column: str, result_type: DataType) -> str:
    """Return the aggregate `sql` of `column`, raising an error if it exceeds `result_type`."""
    if result_type.is_float:
        condition = f"NOT isfinite({sql}) AND bool_and(isfinite({column}))"
    elif result_type.is_integer:
        condition = f"{sql} NOT BETWEEN {result_type.range[0]} AND {result_type.range[-1]}"
    else:  # DuckDB lets a sum have 39 digits
        integer_digits, scale = result_type.digits
        maximum = f"{'9' * integer_digits}.{'9' * scale}"
        condition = f"abs({sql}) > CAST('{maximum}' AS {get_sql_type(result_type)})"
    message = f"column {name}: the sum is out of range for {result_type}".replace("'", "''")
    return f"CASE WHEN {condition} THEN error('{message}') ELSE {sql} END"
