"""Evaluates expressions over batches: in Arrow or DuckDB where exact, and otherwise in Python."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
lazy import duckdb

from packtrain import Context
from packtrain.errors import ExpressionError, TaskError
from packtrain.expressions import (
    Column,
    DataType,
    Evaluator,
    Expr,
    Family,
    compile_evaluator,
    compile_sql,
    fold_constants,
    infer_type,
)
from packtrain.expressions.casts import cast
from packtrain.expressions.nanoseconds import get_nanosecond
from packtrain.expressions.typed_tree import Call, Constant, Input, TypedNode
from packtrain_flow.conversion.array_builders import merge_reasons, nullify_errors
from packtrain_flow.data.array_conversion import convert_array
from packtrain_flow.data.columns import find_field
from packtrain_flow.data.value_conversion import build_column, convert_values, to_arrow_value
from packtrain_flow.execution.flow_resources import FlowResources
from packtrain_flow.expressions.clock import is_clock_reading
from packtrain_flow.files import ConversionResult, to_arrow_type, to_data_type
from packtrain_sql.arrow.date_range import find_range_errors
from packtrain_sql.arrow.precise_times import (
    get_storage,
    has_nanoseconds,
    split_nanoseconds,
    to_python_values,
)
lazy from packtrain_flow.expressions.arrow_compiler import ArrowEvaluator, compile_arrow

# Python evaluates this many rows in less time than DuckDB takes to start.
_PYTHON_ROW_LIMIT = 2000

type _InputColumns = Mapping[int, pa.Array]
"""The columns that an expression reads, by reference index."""


class BoundFormula(NamedTuple):
    """An expression bound to the columns of a step's input and the values of its variables."""

    tree: TypedNode
    columns: tuple[str | None, ...]
    """The column name for each reference of the expression, or None for a variable."""
    type: DataType
    """The type of the result column, which has nanoseconds only if the values can have them."""
    is_secret: bool = False
    """Whether it reads a sensitive variable, or a column that is computed from one."""
    source: pa.Field | None = None
    """The input column that is the result, if the expression is only a reference to it."""
    is_clock_reading: bool = False
    """Whether it is the current time, which a target may round."""


def bind_formula(
    expression: Any,
    schema: pa.Schema,
    task_context: Context,
    result_type: DataType | None = None,
    *,
    secret_columns: Collection[str] = (),
) -> BoundFormula:
    """Type-check `expression` against `schema`, and substitute the variables of `task_context`.

    The value is cast to `result_type` if that is set. `secret_columns` names the columns of
    `schema` that are computed from a secret.
    """
    if not isinstance(expression, Expr):
        raise TaskError("a function cannot replace an expression over rows; use a python step")
    reference_types = []
    columns = []
    variable_values = {}
    for index, reference in enumerate(expression.references):
        if isinstance(reference, Column):
            field = find_field(schema, reference.name)
            data_type = to_data_type(field.type)
            if data_type.has_nanoseconds:  # an expression is not limited to the range of int64
                data_type = data_type._replace(precision=None)
            reference_types.append(data_type)
            columns.append(field.name)
            continue
        data_type, value = task_context.variables.read(reference)
        if data_type.is_exact and data_type.scale is None and value is not None:
            data_type = infer_type(value)
        variable_values[index] = value
        reference_types.append(data_type)
        columns.append(None)
    tree = expression.check(reference_types)
    if tree.type.family is Family.OBJECT:
        raise TaskError("a column cannot hold an object")
    is_secret = any(name in secret_columns for name in columns) or any(
        task_context.is_secret(str(value)) for value in variable_values.values()
    )
    reads_clock = is_clock_reading(tree, expression.references)
    if result_type:
        tree = cast(tree, result_type)
    tree = fold_constants(tree, variable_values)
    if isinstance(tree, Input):
        source = schema.field(columns[tree.index])
        return BoundFormula(tree, tuple(columns), to_data_type(source.type), is_secret, source)
    column_type = tree.type if _may_have_nanoseconds(tree) else tree.type.drop_nanoseconds()
    return BoundFormula(tree, tuple(columns), column_type, is_secret, is_clock_reading=reads_clock)


def _may_have_nanoseconds(tree: TypedNode) -> bool:
    """Return True if a value of `tree` can have digits below a microsecond."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if not node.type.has_nanoseconds:
            continue
        if isinstance(node, Input) or (isinstance(node, Constant) and get_nanosecond(node.value)):
            return True
        if isinstance(node, Call):
            if any(argument.type.family is Family.TEXT for argument in node.arguments):
                return True
            pending += node.arguments
    return False


class BatchEvaluator:
    """Evaluates the formulas of one step, a batch at a time.

    It uses Python until it has evaluated `python_row_limit` rows. After that it prefers Arrow,
    then DuckDB from `resources`, then Python.
    """

    def __init__(self, resources: FlowResources, python_row_limit: int = _PYTHON_ROW_LIMIT) -> None:
        self._resources = resources
        self._remaining_python_rows = python_row_limit
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._python_cache: dict[TypedNode, Evaluator] = {}
        self._arrow_cache: dict[TypedNode, ArrowEvaluator | None] = {}
        self._sql_cache: dict[TypedNode, str | None] = {}

    def evaluate(self, formula: BoundFormula, rows: pa.RecordBatch) -> ConversionResult:
        """Return the values of `formula` for `rows`, and each failure's reason. This blocks."""
        tree = formula.tree
        if isinstance(tree, Input):
            return ConversionResult(rows[formula.columns[tree.index]], None)
        if isinstance(tree, Constant):
            values, reasons = _to_column([tree.value], formula.type)
            if reasons is not None:
                reasons = pa.repeat(reasons[0], len(rows))
            return ConversionResult(pa.repeat(values[0], len(rows)), reasons)
        inputs = {index: rows[name] for index, name in enumerate(formula.columns) if name}
        self._remaining_python_rows -= len(rows)
        if not inputs or self._remaining_python_rows >= 0:
            return self._evaluate_in_python(formula, rows)
        microsecond_inputs = _to_microsecond_columns(inputs)
        if microsecond_inputs is None:
            return self._evaluate_in_python(formula, rows)
        values = self._evaluate_in_arrow(tree, microsecond_inputs)
        if values is not None:
            return ConversionResult(_cast_result(values, formula.type), None)
        sql_result = self._evaluate_in_duckdb(formula, microsecond_inputs)
        if sql_result is None:
            return self._evaluate_in_python(formula, rows)
        values, has_failed = sql_result
        if has_failed is None:
            return ConversionResult(values, None)
        return self._retry_in_python(formula, rows, values, has_failed)

    def _evaluate_in_arrow(self, tree: TypedNode, inputs: _InputColumns) -> pa.Array | None:
        if tree not in self._arrow_cache:
            self._arrow_cache[tree] = compile_arrow(tree)
        evaluate = self._arrow_cache[tree]
        if evaluate is None:
            return None
        try:
            return evaluate(inputs)
        except pa.ArrowNotImplementedError:
            self._arrow_cache[tree] = None
        except pa.ArrowException:
            pass  # the slower evaluators identify any failing rows
        return None

    def _evaluate_in_duckdb(
        self, formula: BoundFormula, inputs: _InputColumns
    ) -> tuple[pa.Array, pa.Array | None] | None:
        """Return the values and, if SQL failed for some rows, their mask. None means no result."""
        tree = formula.tree
        if tree not in self._sql_cache:
            names = [f"c{index}" for index in range(len(formula.columns))]
            self._sql_cache[tree] = compile_sql(tree, names)
        sql = self._sql_cache[tree]
        if sql is None:
            return None
        try:
            return _cast_result(self._select(sql, inputs), formula.type), None
        except duckdb.Error:
            self._resources.raise_if_interrupted()
        try:
            # The struct distinguishes a NULL value from the NULL with which TRY reports an error.
            structs = self._select(f"TRY(struct_pack(value := {sql}))", inputs)
        except duckdb.Error:  # TRY does not catch every class of error
            self._resources.raise_if_interrupted()
            return None
        return _cast_result(pc.struct_field(structs, 0), formula.type), structs.is_null()

    def _select(self, sql: str, inputs: _InputColumns) -> pa.Array:
        if self._connection is None:
            self._connection = self._resources.open_expression_connection()
        table = pa.table({f"c{index}": column for index, column in inputs.items()})
        self._connection.register("batch", table)
        result = self._connection.sql(f"SELECT {sql} AS v FROM batch").to_arrow_table()
        return result[0].combine_chunks()

    def _retry_in_python(
        self, formula: BoundFormula, rows: pa.RecordBatch, values: pa.Array, has_failed: pa.Array
    ) -> ConversionResult:
        """Replace DuckDB's `values` with Python's results for the `rows` where `has_failed`."""
        if has_failed.true_count > max(_PYTHON_ROW_LIMIT, len(rows) // 8):
            # An error costs DuckDB far more time than an evaluation costs Python.
            self._sql_cache[formula.tree] = None
        retried_values, reasons = self._evaluate_in_python(formula, rows.filter(has_failed))
        if reasons is not None:
            reasons = pc.replace_with_mask(pa.nulls(len(rows), pa.string()), has_failed, reasons)
        merged = pc.replace_with_mask(get_storage(values), has_failed, get_storage(retried_values))
        return ConversionResult(merged.cast(values.type), reasons)

    def _evaluate_in_python(self, formula: BoundFormula, rows: pa.RecordBatch) -> ConversionResult:
        if formula.tree not in self._python_cache:
            self._python_cache[formula.tree] = compile_evaluator(formula.tree)
        evaluate = self._python_cache[formula.tree]
        raise_if_interrupted = self._resources.raise_if_interrupted
        columns: list[Iterable[Any]] = []
        range_reasons = None
        for name in formula.columns:
            if name is None:
                columns.append(repeat(None))
                continue
            column = rows[name]
            column_reasons = find_range_errors(column)
            if column_reasons is not None:
                column = nullify_errors(column, column_reasons)
                range_reasons = merge_reasons(range_reasons, column_reasons)
            columns.append(to_python_values(column))
        values: list[Any] = [None] * len(rows)
        reasons: list[str | None] = [None] * len(rows)
        # The range bounds the iteration of a formula that reads no column.
        for index, inputs in enumerate(zip(*columns, range(len(rows)), strict=False)):
            raise_if_interrupted()
            try:
                values[index] = evaluate(inputs)
            except ExpressionError as error:
                reasons[index] = str(error)
        column, conversion_reasons = _to_column(values, formula.type)
        all_reasons = range_reasons
        if range_reasons is not None:
            column = nullify_errors(column, range_reasons)
        if any(reasons):
            all_reasons = merge_reasons(all_reasons, pa.array(reasons, pa.string()))
        if conversion_reasons is not None:
            all_reasons = merge_reasons(all_reasons, conversion_reasons)
        return ConversionResult(column, all_reasons)


def _to_column(values: Sequence[Any], data_type: DataType) -> ConversionResult:
    if data_type.is_exact and data_type.scale is None:  # an Arrow decimal always has a scale
        return convert_values(values, to_data_type(to_arrow_type(data_type)))
    if data_type.family in (Family.DATE, Family.GUID):
        values = [to_arrow_value(value, data_type) for value in values]
    return build_column(values, data_type)


def _to_microsecond_columns(inputs: _InputColumns) -> _InputColumns | None:
    """Return `inputs` for Arrow and SQL, or None if only Python handles a date or time in them."""
    columns = dict(inputs)
    for index, column in inputs.items():
        if find_range_errors(column) is not None:
            return None
        if has_nanoseconds(column.type):
            columns[index], nanoseconds = split_nanoseconds(column)
            if pc.max(nanoseconds).as_py():
                return None
    return columns


def _cast_result(values: pa.Array, data_type: DataType) -> pa.Array:
    result = values.cast(to_arrow_type(data_type.drop_nanoseconds()))
    if data_type.has_nanoseconds:
        return convert_array(result, data_type).values
    return result
