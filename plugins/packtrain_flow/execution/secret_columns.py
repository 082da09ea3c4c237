"""Tracks the columns that are computed from a secret, so that messages do not show their values."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from packtrain import Context
from packtrain_sql.arrow.precise_times import to_python_values

# Registering every row would use unbounded memory. The fragments of these values cover most later
# ones, and a row that fails the flow is always registered.
_MAX_REGISTERED_VALUES = 1000
_VALUES_PER_CALL = 100


class SecretColumns:
    """The names of one step's input and output columns that may be computed from a secret."""

    def __init__(self, task_context: Context) -> None:
        self.input_names: set[str] = set()
        self.output_names: set[str] = set()
        self._task_context = task_context
        self._traced_names: dict[str, bool] = {}
        self._has_secret_side_input = False
        self._registered: dict[str, set[str]] = {}

    def add_input(self, source: SecretColumns, *, is_side_input: bool) -> None:
        """Add the outputs of the upstream step `source`. A side input is any but the first."""
        self.input_names |= source.output_names
        self._has_secret_side_input |= is_side_input and bool(source.output_names)

    def trace_output(self, name: str, *, is_secret: bool) -> None:
        """Record the lineage of the output column `name`, for a step that knows it exactly."""
        self._traced_names[name] = is_secret

    def trace_copy(self, name: str, source_name: str) -> None:
        """Record that the output column `name` has the values of input column `source_name`."""
        self.trace_output(name, is_secret=source_name in self.input_names)

    def resolve_outputs(self, inputs: Sequence[pa.Schema], outputs: Iterable[pa.Schema]) -> None:
        """Set `output_names`. An untraced new column is assumed to depend on every input."""
        unchanged_names = set(inputs[0].names) if inputs else set()
        if self._has_secret_side_input:  # its columns can be mapped to any name
            unchanged_names.clear()
        for name in {name for schema in outputs for name in schema.names}:
            if name in self._traced_names:
                # Under a name that the step replaces, its error output has the input's value.
                is_secret = self._traced_names[name] or name in self.input_names
            elif name in unchanged_names:
                is_secret = name in self.input_names
            else:
                is_secret = bool(self.input_names)
            if is_secret:
                self.output_names.add(name)

    def register_values(self, name: str, values: pa.Array) -> None:
        """Have the run mask the first distinct `values` of the column `name`. This blocks."""
        registered = self._registered.setdefault(name, set())
        capacity = _MAX_REGISTERED_VALUES - len(registered)
        if capacity <= 0:
            return
        with suppress(pa.ArrowNotImplementedError):
            values = values.unique()
        texts = _to_texts(to_python_values(values[:_MAX_REGISTERED_VALUES]))
        new_texts = [text for text in texts if text not in registered][:capacity]
        registered.update(new_texts)
        for start in range(0, len(new_texts), _VALUES_PER_CALL):
            self._task_context.mask_values(new_texts[start : start + _VALUES_PER_CALL])

    def mask_reason(self, reason: str, rows: pa.RecordBatch, row_index: int) -> str:
        """Return `reason` for a failed row, and have the run mask that row's secret values."""
        names = self.input_names.intersection(rows.schema.names)
        texts = _to_texts(to_python_values(rows[name].slice(row_index, 1))[0] for name in names)
        if texts:
            self._task_context.mask_values(texts)
        # The run does not mask very short values, so they are replaced where they are quoted.
        for text in texts:
            for template in ("'{}'", '"{}"', "=({})"):
                reason = reason.replace(template.format(text), template.format("***"))
            if reason.startswith(f"{text} "):
                reason = "***" + reason.removeprefix(text)
        return reason


def _to_texts(values: Iterable[Any]) -> list[str]:
    return [str(value) for value in values if value is not None and not isinstance(value, bool)]
