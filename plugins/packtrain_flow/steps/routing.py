"""The steps that do not modify rows: `filter`, `split` and `count`."""

from collections.abc import Mapping
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from packtrain.errors import TaskError
from packtrain.expressions import Expr, Family
from packtrain.model import Formula
from packtrain_flow.conversion.array_builders import FALSE, NULL_TEXT, join_text
from packtrain_flow.data.batch import Batch, RowErrors
from packtrain_flow.execution.step_context import ERRORS, MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType, get_raw_setting
from packtrain_flow.expressions.error_dispositions import FormulaErrors, PolicyFormula
from packtrain_flow.expressions.evaluator import BatchEvaluator, bind_formula
from packtrain_flow.files import DispositionOverrides
from packtrain_sql.arrow.scalars import to_string_scalar

DROPPED = "dropped"
_NULL_CONDITION_REASON = (
    "the condition is NULL; test for that with ISNULL, or set on_error: ignore to treat it as false"
)


class Case(DispositionOverrides):
    """The condition `when` for one output of a `split` step."""

    short_form = "when"

    when: Formula


class Filter(StepType):
    """Emits the rows for which `when` is true, and sends the others to the output `dropped`."""

    short_form = "when"
    dispositions = ("fail", "redirect", "ignore")
    can_truncate = True

    when: Formula

    @classmethod
    def get_outputs(cls, raw_settings: Any) -> Mapping[str, bool]:
        return {MAIN: False, DROPPED: False}

    async def plan(self, context: StepContext) -> StepPlan:
        return _plan_cases(context, {MAIN: Case.model_construct(when=self.when)}, DROPPED)


class Split(StepType):
    """Sends each row to the first output whose condition is true, or else to the main output."""

    whole_form = "cases"
    dispositions = ("fail", "redirect", "ignore")
    can_truncate = True

    cases: dict[str, Case] = Field(min_length=1)

    @model_validator(mode="after")
    def _reject_reserved_names(self) -> Self:
        if self.cases.keys() & {MAIN, ERRORS}:
            raise ValueError("a case needs a name other than 'errors'")
        return self

    @classmethod
    def get_outputs(cls, raw_settings: Any) -> Mapping[str, bool]:
        cases = raw_settings
        if not isinstance(cases, dict):
            cases = get_raw_setting(raw_settings, "cases") or ()
        return {MAIN: False} | {str(name): True for name in cases if name != "on_error"}

    async def plan(self, context: StepContext) -> StepPlan:
        return _plan_cases(context, self.cases, MAIN)


def _plan_cases(context: StepContext, cases: Mapping[str, Case], default_output: str) -> StepPlan:
    """Return a plan that routes rows by `cases`, and the unmatched rows to `default_output`."""
    conditions = {}
    source_names: set[str] = set()
    evaluator = BatchEvaluator(context.resources)
    for output, case in cases.items():
        with context.collect_errors(_get_case_label(output)):
            policy = context.resolve_policy(case)
            formula = bind_formula(
                case.when,
                context.input_schema,
                context.task_context,
                secret_columns=context.secret_columns.input_names,
            )
            conditions[output] = PolicyFormula(formula, policy, evaluator)
            source_names.update(filter(None, formula.columns))
            if formula.type.family is not Family.BOOLEAN:
                raise TaskError(f"a condition must be true or false, not {formula.type.family}")

    def route_batch(batch: Batch) -> OutputBatches:
        outputs = {}
        errors = RowErrors()
        is_unrouted = pc.invert(pa.repeat(FALSE, len(batch)))
        for output, condition in conditions.items():
            # Later conditions are not evaluated for a routed row, since they could fail on it.
            results, formula_errors = condition.evaluate(batch.filter(is_unrouted).rows)
            if results.null_count:
                null_reasons = _get_null_reasons(results, formula_errors)
                formula_errors.append(FormulaErrors(null_reasons, condition.policy.on_error))
                _add_case_errors(errors, output, formula_errors, is_unrouted)
            is_match = pc.replace_with_mask(is_unrouted, is_unrouted, results.fill_null(FALSE))
            outputs[output] = batch.filter(is_match)
            is_unrouted = pc.and_not(is_unrouted, is_match)
            if errors:
                is_unrouted = pc.and_(is_unrouted, errors.reasons.is_null())
        if errors:
            outputs[ERRORS] = context.reject_rows(batch, errors)
        outputs[default_output] = batch.filter(is_unrouted)
        return outputs

    schemas = dict.fromkeys((*cases, default_output), context.input_schema)
    return context.plan_streaming(route_batch, schemas, source_names)


def _get_case_label(output: str) -> str:
    """Return the name in messages of the case for `output`. A filter's only case has none."""
    return "" if output == MAIN else f"case {output}"


def _get_null_reasons(results: pa.Array, formula_errors: list[FormulaErrors]) -> pa.Array:
    """Return a reason for each of `results` that is NULL although its evaluation did not fail."""
    is_null = results.is_null()
    for category in formula_errors:
        if category.reasons is not None:
            is_null = pc.and_(is_null, category.reasons.is_null())
    return pc.if_else(is_null, to_string_scalar(_NULL_CONDITION_REASON), NULL_TEXT)


def _add_case_errors(
    errors: RowErrors, output: str, formula_errors: list[FormulaErrors], is_evaluated: pa.Array
) -> None:
    """Add `formula_errors`, which cover only the rows where `is_evaluated`, to `errors`."""
    label = _get_case_label(output)
    prefix = f"{label}: " if label else ""
    no_reasons = pa.nulls(len(is_evaluated), pa.string())
    for reasons, disposition, is_truncation in formula_errors:
        if reasons is not None:
            all_reasons = pc.replace_with_mask(no_reasons, is_evaluated, join_text(prefix, reasons))
            errors.add_with_disposition(None, all_reasons, disposition, is_truncation=is_truncation)


class Count(StepType):
    """Emits its input unchanged, and sets `variable` to the row count after the last row."""

    short_form = "variable"
    has_side_effects = True

    variable: str | None = None

    async def plan(self, context: StepContext) -> StepPlan:
        variables = context.task_context.variables
        if self.variable:
            variables.check(self.variable, Expr("0L"))

        async def run() -> None:
            row_count = 0
            async for batch in context.inputs[0]:
                row_count += len(batch)
                await context.emit({MAIN: batch})
            if self.variable:
                variables[self.variable] = row_count

        return StepPlan({MAIN: context.input_schema}, run, required_columns=())
