"""The steps that compute columns: `derive`, `convert` and `select`."""

from functools import partial

import pyarrow as pa
from pydantic import Field

from packtrain.expressions import DataType, Expr, Family
from packtrain.model import Formula, Type
from packtrain_flow.data.batch import Batch, RowErrors
from packtrain_flow.data.columns import (
    NonEmptyNameMapping,
    copy_field,
    create_field,
    create_schema,
    extend_schema,
    find_field,
    find_fields,
    resolve_output_name,
)
from packtrain_flow.data.type_conversion import (
    ColumnConversion,
    convert_columns,
    fit_type,
    plan_conversion,
)
from packtrain_flow.execution.step_context import MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.expressions.error_dispositions import PolicyFormula
from packtrain_flow.expressions.evaluator import BatchEvaluator, bind_formula
from packtrain_flow.files import DispositionOverrides, Notation
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type, tag_logical_type
from packtrain_sql.arrow.write_tags import tag_rounding


class DerivedColumn(DispositionOverrides):
    """A column that is computed by `expr`, and converted to `type` if that is set."""

    short_form = "expr"

    expr: Formula
    type: Type | None = None
    lenient: bool = False
    """Whether `type` is applied as a cast, which may round or truncate the value."""


class _Derivation:
    """Computes the output column `name` as `column` specifies."""

    def __init__(
        self, name: str, column: DerivedColumn, context: StepContext, evaluator: BatchEvaluator
    ) -> None:
        self._name = name
        self._conversion: ColumnConversion | None = None
        policy = context.resolve_policy(column)
        bind = partial(
            bind_formula,
            column.expr,
            context.input_schema,
            context.task_context,
            secret_columns=context.secret_columns.input_names,
        )
        formula = bind()
        may_round = column.lenient or formula.is_clock_reading
        if column.type and (may_round or _is_lossless_cast(formula.type, column.type)):
            formula = bind(column.type)
        self._formula = PolicyFormula(formula, policy, evaluator)
        self.is_secret = formula.is_secret
        self.source_names = list(filter(None, formula.columns))
        self.field = create_field(name, formula.type)
        if formula.source and not column.type:
            self.field = copy_field(formula.source, name)
        elif _has_unconstrained_type(column, self.field, self.source_names, context.input_schema):
            self.field = tag_logical_type(self.field, LogicalType.NUMERIC)
        if column.type and formula.tree.type != column.type:
            # The lenient text of a float is that of a cast, with more digits where needed.
            notation = Notation(lenient=True) if column.type.family is Family.TEXT else None
            target_type = fit_type(column.type, self.field)
            self._conversion = plan_conversion(self.field, name, target_type, notation, policy)
            self.field = create_field(name, target_type)
        if formula.is_clock_reading and formula.type.family is Family.DATE:
            self.field = tag_rounding(self.field)

    def evaluate(self, rows: pa.RecordBatch, errors: RowErrors) -> pa.Array:
        """Return the column's values for `rows`, and add its errors to `errors`."""
        values, formula_errors = self._formula.evaluate(rows)
        if self._conversion:
            values, conversion_errors = self._formula.convert(values, self._conversion)
            formula_errors += conversion_errors
        for reasons, disposition, is_truncation in formula_errors:
            errors.add_with_disposition(
                self._name, reasons, disposition, is_truncation=is_truncation
            )
        return values


def _has_unconstrained_type(
    column: DerivedColumn, field: pa.Field, source_names: list[str], input_schema: pa.Schema
) -> bool:
    """Return True if the size of the decimal `field` follows from an unconstrained `numeric`."""
    is_declared = column.type or (isinstance(column.expr, Expr) and column.expr.is_cast)
    if is_declared or not pa.types.is_decimal(field.type):
        return False
    sources = map(input_schema.field, source_names)
    return LogicalType.NUMERIC in map(get_logical_type, sources)


def _is_lossless_cast(source: DataType, target: DataType) -> bool:
    """Return True if a cast from `source` to `target` can fail, but cannot round or truncate."""
    if source.family is Family.BOOLEAN:
        return True
    return target.family in (Family.TEXT, Family.BYTES, Family.GUID) and not source.is_float


class Derive(StepType):
    """Adds or replaces columns. Every expression reads the step's input, not another's result."""

    whole_form = "columns"
    dispositions = ("fail", "redirect", "ignore")
    can_truncate = True

    columns: dict[str, DerivedColumn] = Field(min_length=1)

    async def plan(self, context: StepContext) -> StepPlan:
        derivations = []
        evaluator = BatchEvaluator(context.resources)
        secret_columns = context.secret_columns
        for name, column in self.columns.items():
            with context.collect_errors(f"column {name}"):
                output_name = resolve_output_name(context.input_schema, name)
                derivation = _Derivation(output_name, column, context, evaluator)
                derivations.append(derivation)
                secret_columns.trace_output(output_name, is_secret=derivation.is_secret)
        derived_fields = create_schema(derivation.field for derivation in derivations)
        schema = extend_schema(
            context.input_schema, {field.name: field for field in derived_fields}
        )

        def derive_batch(batch: Batch) -> OutputBatches:
            columns = {}
            errors = RowErrors()
            for derivation in derivations:
                name = derivation.field.name
                columns[name] = derivation.evaluate(batch.rows, errors)
                if derivation.is_secret:
                    secret_columns.register_values(name, columns[name])
            return context.apply_disposition(batch, batch.with_columns(schema, columns), errors)

        source_names = {name for derivation in derivations for name in derivation.source_names}
        return context.plan_streaming(derive_batch, {MAIN: schema}, source_names)


class ConvertedColumn(Notation, DispositionOverrides):
    """A column of `type`, converted from the column `from`, which defaults to the same name."""

    short_form = "type"

    type: Type
    from_: str | None = None
    from_type: Type | None = None


class Convert(StepType):
    """Converts columns to other types. A value that the conversion would alter is an error."""

    whole_form = "columns"
    dispositions = ("fail", "redirect", "ignore")
    can_truncate = True

    columns: dict[str, ConvertedColumn] = Field(min_length=1)

    async def plan(self, context: StepContext) -> StepPlan:
        conversions = []
        output_fields = {}
        for name, column in self.columns.items():
            with context.collect_errors():
                source = find_field(context.input_schema, column.from_ or name)
                output_name = resolve_output_name(context.input_schema, name)
                conversion = plan_conversion(
                    source,
                    output_name,
                    fit_type(column.type, source),
                    notation=column,
                    policy=context.resolve_policy(column),
                    source_type=column.from_type,
                )
                conversions.append(conversion)
                output_fields[output_name] = create_field(output_name, conversion.target_type)
                context.secret_columns.trace_copy(output_name, source.name)
        schema = extend_schema(context.input_schema, output_fields)

        def convert_batch(batch: Batch) -> OutputBatches:
            columns, errors = convert_columns(batch.rows, conversions)
            return context.apply_disposition(batch, batch.with_columns(schema, columns), errors)

        source_names = {conversion.source_name for conversion in conversions}
        return context.plan_streaming(convert_batch, {MAIN: schema}, source_names)


class Select(StepType):
    """Selects, orders and renames columns."""

    whole_form = "columns"

    columns: NonEmptyNameMapping

    async def plan(self, context: StepContext) -> StepPlan:
        fields = find_fields(context.input_schema, self.columns.values())
        sources = dict(zip(self.columns, fields, strict=True))
        schema = pa.schema(copy_field(field, name) for name, field in sources.items())
        for name, field in sources.items():
            context.secret_columns.trace_copy(name, field.name)
        # Pruning follows a column by its name, so only a renamed one is always required.
        renamed = {name: field.name for name, field in sources.items() if field.name != name}

        def select_columns(batch: Batch) -> OutputBatches:
            columns = {name: batch.rows[source_name] for name, source_name in renamed.items()}
            return {MAIN: batch.with_columns(schema, columns)}

        return context.plan_streaming(select_columns, {MAIN: schema}, set(renamed.values()))
