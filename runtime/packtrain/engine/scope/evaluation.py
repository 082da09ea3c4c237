"""Evaluating settings, and recording the decisions that a retry or a resume replays."""

from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from packtrain.engine.frame import Frame
from packtrain.engine.ledger.write_history import MISSING
from packtrain.engine.scope.name_resolution import evaluate_inline
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import ExpressionError, TaskError, UnresolvedValueError
from packtrain.events import Decided
from packtrain.expressions import Expr
from packtrain.model import Computed, Settings, Template
from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.field_types import Deferred
from packtrain.model.base.source_location import SourceLocation
from packtrain.model.base.template import iter_deferred, substitute_deferred
from packtrain.model.values.fingerprint import compute_fingerprint


async def evaluate_formula(frame: Frame, formula: Deferred) -> Value:
    """Evaluate an expression, or call a Python function. A synchronous one runs in a thread."""
    if isinstance(formula, Expr):
        return evaluate_inline(frame, formula)
    context = frame.create_function_context()
    with frame.interruptible():
        if iscoroutinefunction(formula):
            result = formula(context)
        else:
            result = await context.in_thread(formula, context)
        if isawaitable(result):
            result = await result
        return context.wrap_value(result)


async def evaluate_setting[T](frame: Frame, raw_value: T | Computed[T]) -> T:
    """Return `raw_value`, or its formula's result as the setting's type."""
    if not isinstance(raw_value, Computed):
        return raw_value
    value = await evaluate_formula(frame, raw_value.formula)
    try:
        return raw_value.convert(value.content)
    except ValueError as error:
        raise ExpressionError(f"{error} (from {_describe_formula(raw_value.formula)})") from None


async def evaluate_condition(frame: Frame, formula: Deferred) -> Value:
    """Return a boolean. An expression must give one; a function's result is tested for truth."""
    result = (await evaluate_formula(frame, formula)).content
    if isinstance(formula, Expr) and not isinstance(result, bool):
        actual = "NULL" if result is None else "another type"
        raise ExpressionError(
            f"a condition must be true or false, not {actual} (in {formula.text})"
        )
    return Value(bool(result))


async def evaluate_tree(
    frame: Frame, tree: Any, formulas: Iterable[Deferred] | None = None
) -> Value:
    """Return a copy of `tree` with each formula evaluated. Passing `formulas` saves the search."""
    if formulas is None:
        formulas = iter_deferred(tree)
    values = {}
    is_unresolved = False
    for formula in formulas:
        try:
            values[id(formula)] = await evaluate_formula(frame, formula)
        except UnresolvedValueError:
            is_unresolved = True  # validation can still check the other formulas
    if is_unresolved:
        raise UnresolvedValueError
    contents = {key: value.content for key, value in values.items()}
    is_sensitive = any(value.sensitive for value in values.values())
    return Value(substitute_deferred(tree, contents), is_sensitive)


async def instantiate_template[S: Settings](frame: Frame, template: Template[S]) -> S:
    """Return the settings of `template` with its formulas evaluated in `frame`.

    A template without formulas has its instance in `ready`. `pending` lists the formulas.
    """
    if template.ready is not None:
        return template.ready
    tree = await evaluate_tree(frame, template.tree, template.pending)
    return build_settings(template.settings_class, tree.content)


def build_settings[S: Settings](settings_class: type[S], values: Any) -> S:
    """Validate `values` as `settings_class`, or raise one `TaskError` with all problems."""
    collector = ErrorCollector()
    with collector.capture():
        return settings_class.model_validate(values)
    raise TaskError("; ".join(map(str, collector.to_problems(values, SourceLocation()))))


async def get_or_record_decision(
    frame: Frame,
    key: str,
    compute: Callable[[], Awaitable[Value]],
    *,
    path: str | None = None,
    replay_secrets: bool = True,
) -> Value:
    """Return the decision `key` of `path` (by default that of `frame`), calling `compute` once.

    Every retry and resume gets the recorded value. Without `replay_secrets`, a sensitive value is
    not recorded but computed again, since changing it may be the fix for a failure.
    """
    path = path or frame.path
    stored = frame.run.ledger.get_decision(path, key)
    if stored is not MISSING:
        return frame.run.restore_value(stored)
    value = await compute()
    if replay_secrets or not value.sensitive:
        record_decision(frame, key, value, path)
    return value


def record_decision(frame: Frame, key: str, value: Value, path: str | None = None) -> None:
    """Publish `value` as the decision `key`. A repeated list or mapping is stored only once."""
    run = frame.run
    # Each pass of a loop may bind the same large object under one key, so the path is ignored.
    # Identity is tested because a comparison would take time proportional to the object's size.
    is_repeat = value.content is run.ledger.last_decided.get(key, MISSING) and not value.sensitive
    content = None if is_repeat else run.protect_value(value)
    path = path or frame.path
    event = Decided(run=run.id, path=path, key=key, value=content, is_repeat=is_repeat)
    frame.publish_decision(event)


def create_decision_key(key: str, definition: Any) -> str:
    """Append the fingerprint of `definition` to `key`, so that an edit invalidates the decision."""
    return f"{key} {compute_fingerprint(definition)}"


def _describe_formula(formula: Deferred) -> str:
    if isinstance(formula, Expr):
        return formula.text
    return getattr(formula, "__name__", "a function")
