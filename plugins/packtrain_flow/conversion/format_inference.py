"""Inferring a column's decimal mark, or its order of day and month, from its values."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, Family
from packtrain_flow.conversion.array_builders import find_first_true, get_data_bytes, match_full
from packtrain_flow.conversion.dates import DAY_FIRST, MONTH_FIRST
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.conversion.numbers import build_number_pattern

_LEADING_VALUE_COUNT = 32
_PLAIN_FRACTION = re.compile(r"-?[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})")
"""A number whose point cannot be a group separator."""


class Evidence(NamedTuple):
    """A `value` whose meaning depends on the inferred setting, and its `line`."""

    line: int
    value: str
    candidate: str | None
    """The only candidate under which `value` is valid, or None if `value` is ambiguous."""


class FormatInference(ABC):
    """Decides between two `candidates` for the `Notation` field that `setting` names."""

    setting: ClassVar[str]
    candidates: ClassVar[tuple[str, str]]

    @property
    def hint(self) -> str:
        return f"set '{self.setting}' to '{self.candidates[0]}' or '{self.candidates[1]}'"

    @abstractmethod
    def applies_to(self, text: pa.Array) -> bool:
        """Return False if a fast test shows that no value of `text` depends on the setting."""

    @abstractmethod
    def classify(self, text: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
        """Return masks of `text`: requires the first candidate, the second, or is ambiguous."""

    def find_evidence(self, text: pa.Array, lines: pa.Array) -> Iterator[Evidence]:
        """Yield the first value of `text` in each class of `classify`, in the order of `lines`."""
        if not self.applies_to(text):
            return
        text = pc.utf8_trim_whitespace(text)
        candidates_by_index = {}
        for mask, candidate in zip(self.classify(text), (*self.candidates, None), strict=True):
            index = find_first_true(mask)
            if index is not None:
                candidates_by_index[index] = candidate
        for index in sorted(candidates_by_index):
            yield Evidence(lines[index].as_py(), text[index].as_py(), candidates_by_index[index])


class DecimalMarkInference(FormatInference):
    """Infers whether numbers use a decimal point or a decimal comma."""

    setting = "decimal_mark"
    candidates = (".", ",")

    def applies_to(self, text: pa.Array) -> bool:
        data = get_data_bytes(text)
        return b"." in data or b"," in data

    def find_evidence(self, text: pa.Array, lines: pa.Array) -> Iterator[Evidence]:
        # Compiling the patterns of `classify` takes longer than reading a small file.
        first = self._find_leading_point(text, lines)
        if first:
            yield first
        yield from (item for item in super().find_evidence(text, lines) if item != first)

    def _find_leading_point(self, text: pa.Array, lines: pa.Array) -> Evidence | None:
        """Return the first evidence in `text` if it is an early value such as `2.5`."""
        if not self.applies_to(text):
            return None
        for index, value in enumerate(text[:_LEADING_VALUE_COUNT].to_pylist()):
            if value and _PLAIN_FRACTION.fullmatch(value):
                return Evidence(lines[index].as_py(), value, ".")
            if value and ("." in value or "," in value):
                break
        return None

    def classify(self, text: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
        with_point = match_full(text, build_number_pattern("."))
        with_comma = match_full(text, build_number_pattern(","))
        ambiguous = pc.and_(pc.and_(with_point, with_comma), match_full(text, ".*[.,].*"))
        return pc.and_not(with_point, with_comma), pc.and_not(with_comma, with_point), ambiguous


class DateOrderInference(FormatInference):
    """Infers whether numeric dates start with the day or the month."""

    setting = "date_format"
    candidates = (DAY_FIRST, MONTH_FIRST)

    def applies_to(self, text: pa.Array) -> bool:
        first_bytes = pc.binary_slice(text.view(pa.binary()), 0, 3)
        starts_with_year = pc.ascii_is_decimal(first_bytes.view(pa.string()))
        if not starts_with_year.false_count:  # the common case; twice as fast as the regex
            return False
        return bool(pc.match_substring_regex(text, r"^\W*\d\d?[-/.]").true_count)

    def classify(self, text: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
        def match_dates(*prefixes: tuple[str, str]) -> pa.Array:
            alternatives = "|".join(f"{first}[-/.]{second}" for first, second in prefixes)
            return match_full(text, rf"(?:{alternatives})[-/.]\d{{4}}(?:\D.*)?")

        month = "(?:0?[1-9]|1[0-2])"
        day_above_12 = "(?:1[3-9]|2[0-9]|3[01])"
        day_equals_month = match_dates(*((f"0?{number}", f"0?{number}") for number in range(1, 13)))
        ambiguous = pc.and_not(match_dates((month, month)), day_equals_month)
        return match_dates((day_above_12, month)), match_dates((month, day_above_12)), ambiguous


def select_inference(target: DataType, notation: Notation) -> FormatInference | None:
    """Return the inference that a column of type `target` needs under `notation`, if any."""
    if notation.lenient:
        return None
    if target.family is Family.NUMBER and not notation.decimal_mark:
        return DecimalMarkInference()
    if target.family is Family.DATE and not notation.date_format:
        return DateOrderInference()
    return None
