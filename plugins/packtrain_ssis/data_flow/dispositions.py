"""Translates SSIS's per-column error and truncation dispositions into step settings."""

from collections import Counter
from collections.abc import Iterable, Mapping

from packtrain.expressions import DataType, Family
from packtrain_ssis.data_flow.component_model import PipelineElement
from packtrain_ssis.translation.output_values import RawSettings


class Dispositions:
    """Collects dispositions by column. The most common becomes the default of the step."""

    def __init__(self) -> None:
        self._errors: dict[str, str] = {}
        self._truncations: dict[str, str] = {}

    def add_expression(self, name: str, element: PipelineElement) -> None:
        """Record both dispositions of `element` for the expression `name`."""
        self._errors[name] = element.on_error
        self._truncations[name] = element.on_truncation

    def add_conversion(self, name: str, element: PipelineElement, target: DataType) -> None:
        """Record the dispositions of `element` that apply when `name` is converted to `target`.

        A conversion to text cannot fail, and only text and bytes can be truncated.
        """
        if target.family is not Family.TEXT:
            self._errors[name] = element.on_error
        if target.length is not None:
            self._truncations[name] = element.on_truncation

    def ignore_errors(self, names: Iterable[str]) -> None:
        """Set the error disposition to `ignore` for those columns in `names` that have one."""
        self._errors |= {name: "ignore" for name in names if name in self._errors}

    def apply(self, columns: Mapping[str, RawSettings], *, can_ignore: bool = True) -> RawSettings:
        """Return the step's keys, and add overrides to the `columns` whose dispositions differ.

        If `can_ignore` is false, the step cannot have `on_error: ignore`, and only columns can.
        """
        on_truncation = _choose_step_disposition(self._truncations)
        on_error = _choose_step_disposition(self._errors or self._truncations).replace(
            "cut", "fail"
        )
        if on_error == "ignore" and not can_ignore:
            on_error = "fail"
        truncation_follows_error = True
        for name, settings in columns.items():
            if self._errors.get(name, on_error) != on_error:
                settings["on_error"] = self._errors[name]
                truncation_follows_error = (
                    truncation_follows_error and name not in self._truncations
                )
            if self._truncations.get(name, on_truncation) != on_truncation:
                settings["on_truncation"] = self._truncations[name]
        step_keys = {} if on_error == "fail" else {"on_error": on_error}
        if self._truncations and not (truncation_follows_error and on_truncation == on_error):
            step_keys["on_truncation"] = on_truncation
        return step_keys


def _choose_step_disposition(dispositions: Mapping[str, str]) -> str:
    """Return the most common of `dispositions`, or `redirect`, which a column needs on its step."""
    counts = Counter(dispositions.values())
    if counts["redirect"]:
        return "redirect"
    return max(counts, key=counts.__getitem__, default="fail")


def get_row_disposition(element: PipelineElement) -> RawSettings:
    """Return the `on_error` key for an `element` that accepts or rejects entire rows."""
    return {} if element.on_error == "fail" else {"on_error": element.on_error}


def shorten_columns(columns: Mapping[str, RawSettings], key: str) -> RawSettings:
    """Return `columns`, with each one that has only `key` replaced by the value of that key."""
    return {
        name: settings[key] if settings.keys() == {key} else settings
        for name, settings in columns.items()
    }
