"""Detecting a footer row of totals."""

import math
import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import match_full
from packtrain_flow.files.header_detection import NUMERIC_TEXT

_LABEL = re.compile(
    r"\W*((grand|sub)\W?)?(total(s|es?)?|totaal|sum|summe|gesamt(summe)?)\W*", re.IGNORECASE
)
_DECIMAL_MARKS = ".,"
_MIN_ADDEND_COUNT = 2


def is_labelled_total(values: Sequence[str]) -> bool:
    """Return True if the non-empty `values` are a label such as "Total", and then only numbers."""
    non_empty = [value for value in values if value]
    if len(non_empty) < 2 or not _LABEL.fullmatch(non_empty[0]):
        return False
    return all(map(NUMERIC_TEXT.fullmatch, non_empty[1:]))


def is_unlabelled_candidate(values: Sequence[str]) -> bool:
    """Return True if the first of `values` is empty, and the non-empty ones are all numbers."""
    non_empty = [value for value in values if value]
    return bool(non_empty) and not values[0] and all(map(NUMERIC_TEXT.fullmatch, non_empty))


def equals_column_sums(values: Sequence[str], batches: Iterable[Sequence[pa.Array]]) -> bool:
    """Return True if each non-empty one of `values` is the sum of its column in `batches`.

    Return False if the first column has a NULL, since a row without a key is then ordinary data.
    """
    indices = [index for index, value in enumerate(values) if value]
    sums = {(index, mark): 0.0 for index in indices for mark in _DECIMAL_MARKS}
    addend_count = 0
    for fields in batches:
        if fields[0].null_count:
            return False
        addend_count += len(fields[0])
        for index, mark in sums:
            sums[index, mark] += _sum_numbers(fields[index], mark)
    matching_indices = set()
    for (index, mark), column_sum in sums.items():
        total = _sum_numbers(pa.array([values[index]], pa.string()), mark)
        if math.isclose(total, column_sum, rel_tol=1e-12):
            matching_indices.add(index)
    has_nonzero_sum = any(sums.values())
    is_complete_match = len(matching_indices) == len(indices)
    return addend_count >= _MIN_ADDEND_COUNT and has_nonzero_sum and is_complete_match


def _sum_numbers(text: pa.Array, decimal_mark: str) -> float:
    """Sum `text`, ignoring group separators, currency signs and values that are not numbers."""
    text = pc.replace_substring_regex(text, r"^\s*\(", "-")
    text = pc.replace_substring_regex(text, f"[^0-9{decimal_mark}-]", "")
    text = pc.replace_substring(text, decimal_mark, ".")
    numbers = text.filter(match_full(text, r"-?[0-9]{1,40}(\.[0-9]+)?"))
    return float(pc.sum(numbers.cast(pa.float64()), min_count=0).as_py())
