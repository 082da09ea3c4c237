"""Inferring the decimal mark of a file, for the columns whose own values are all ambiguous."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import Family
from packtrain_flow.conversion.array_builders import match_full
from packtrain_flow.conversion.format_inference import (
    DecimalMarkInference,
    Evidence,
    select_inference,
)
from packtrain_flow.conversion.numbers import build_number_pattern
from packtrain_flow.files.column_binding import BoundColumn


class FileDecimalMark:
    """Collects the first decisive value of each of `columns`. `default` applies if none has one."""

    def __init__(self, columns: Sequence[BoundColumn], default: str | None) -> None:
        self._default = default
        self._inference = DecimalMarkInference()
        self._number_columns = {
            column.name: column
            for column in columns
            if isinstance(select_inference(column.type, column.settings), DecimalMarkInference)
        }
        """The declared number columns that have had no decisive value yet."""
        self._text_columns = {
            column.name: column for column in columns if column.type.family is Family.TEXT
        }
        """The text columns whose values have all been numbers with a decimal comma, or integers."""
        self._text_columns_with_comma: set[str] = set()
        self._evidence_by_mark: dict[str, Evidence] = {}

    def scan_rows(self, get_text: Callable[[BoundColumn], pa.Array], lines: pa.Array) -> None:
        """Add the rows on `lines`. `get_text(column)` returns their values of `column`."""
        for column in list(self._number_columns.values()):
            self._scan_number_column(column, get_text(column), lines)
        for column in list(self._text_columns.values()):
            self._scan_text_column(column, get_text(column), lines)

    def resolve(self, ambiguous: Evidence) -> Evidence | None:
        """Return the evidence by which to read `ambiguous`, or None if that is not certain."""
        if len(self._evidence_by_mark) == 1:
            return next(iter(self._evidence_by_mark.values()))
        if self._evidence_by_mark or self._default is None:
            return None
        # A text column may contain lists such as "1,2", so it only prevents the default.
        if self._text_columns_with_comma and "," in ambiguous.value:
            return None
        return ambiguous._replace(candidate=self._default)

    def _scan_number_column(self, column: BoundColumn, text: pa.Array, lines: pa.Array) -> None:
        for evidence in self._inference.find_evidence(text, lines):
            mark = evidence.candidate
            if mark is None:
                continue
            del self._number_columns[column.name]
            is_invalid_integer = column.type.is_integer and mark in evidence.value.rstrip("0")[:-1]
            if not is_invalid_integer:
                self._evidence_by_mark.setdefault(mark, evidence)
            return

    def _scan_text_column(self, column: BoundColumn, text: pa.Array, lines: pa.Array) -> None:
        is_number = match_full(pc.utf8_trim_whitespace(text), build_number_pattern(","))
        if is_number.false_count > text.null_count:
            del self._text_columns[column.name]
            self._text_columns_with_comma.discard(column.name)
        elif any(item.candidate == "," for item in self._inference.find_evidence(text, lines)):
            self._text_columns_with_comma.add(column.name)
