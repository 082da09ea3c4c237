"""Converting the cells of one column from calamine's Python values to Arrow."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from types import NoneType
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CellError

from packtrain.expressions import DataType, Kind
from packtrain_flow.conversion.array_builders import FALSE, get_data_bytes, join_text, match_full
from packtrain_sql.arrow.scalars import to_float_scalar

_MAX_EXACT_INTEGER = 2**53
_MIN_16_DIGIT_INTEGER = 10**15
_MIN_POSITIONAL_FLOAT = 1e-6
_MAX_POSITIONAL_FLOAT = 1e10
"""Outside these bounds, Arrow formats a float with an exponent."""
_SHORT_NUMBER = r"-?[0-9]{1,15}(\.[0-9]{1,9})?"
_PLAIN_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]{0,8}[1-9])?"
_AMBIGUOUS_NUMBER = r"-?[1-9][0-9]{0,2}\.[0-9]{3}"
"""A number whose point would be a group separator in a text cell with a decimal comma."""
_ERROR_TEXTS = frozendict({"#DATA!": "#GETTING_DATA", "": "#ERROR"})
"""The text of the errors that calamine names differently from Excel, or not at all."""
_MILLISECOND = timedelta(milliseconds=1)


class NegativeDate(NamedTuple):
    """A cell that has a date format and the negative number `serial`."""

    serial: float


class Column:
    """The cells of a column, grouped by type. `format_cells` joins the groups."""

    def __init__(self) -> None:
        self.row_count = 0
        self.errors: dict[int, str] = {}
        """The text of each error cell, such as `#N/A`, by row index."""
        self.invalid_dates: dict[int, str] = {}
        """The serial number of each cell that has a date format but is no date, by row index."""
        self._blocks: list[dict[type, pa.Array]] = []

    def add_cells(self, cells: Sequence[Any]) -> None:
        """Append `cells`, where None is an empty cell."""
        cell_types = set(map(type, cells)) - {NoneType}
        arrays: dict[type, pa.Array] = {NoneType: pa.nulls(len(cells), pa.string())}
        for cell_type in cell_types:
            values = cells
            if len(cell_types) > 1:
                values = [cell if type(cell) is cell_type else None for cell in cells]
            arrays[cell_type] = self._build_array(cell_type, values)
        self._blocks.append(arrays)
        self.row_count += len(cells)

    def get_values(self, target: DataType) -> pa.Array | None:
        """Return the cells as `target`, if Arrow formats these values as `format_cells` does."""
        cell_types = {cell_type for arrays in self._blocks for cell_type in arrays} - {NoneType}
        if cell_types == {date} and target.kind is Kind.DBDATE:
            return self._concatenate(pa.date32())
        if not cell_types <= {int, float} or target.kind not in (Kind.I8, Kind.R8):
            return None
        numbers = self._concatenate(pa.float64())
        magnitudes = pc.abs(numbers.filter(pc.not_equal(numbers, to_float_scalar(0))))
        smallest, largest = (bound or 1 for bound in pc.min_max(magnitudes).as_py().values())
        if pc.is_nan(numbers).true_count:
            return None
        if target.is_float:
            is_positional = smallest >= _MIN_POSITIONAL_FLOAT and largest < _MAX_POSITIONAL_FLOAT
            return numbers if is_positional else None
        if largest >= _MIN_16_DIGIT_INTEGER or pc.equal(pc.trunc(numbers), numbers).false_count:
            return None
        return numbers.cast(pa.int64())

    def _concatenate(self, arrow_type: pa.DataType) -> pa.Array:
        """Return all cells, which must be empty or of `arrow_type`."""
        chunks = [pa.nulls(0, arrow_type)]
        for arrays in self._blocks:
            nulls, *groups = arrays.values()
            chunks.append(pc.coalesce(*groups, pa.nulls(len(nulls), arrow_type)))
        return pa.concat_arrays(chunks)

    def format_cells(self, target: DataType) -> pa.Array:
        """Return the text of each cell, for conversion to `target`."""
        has_timestamps = any(datetime in arrays for arrays in self._blocks)
        chunks = [pa.nulls(0, pa.string())]
        for arrays in self._blocks:
            texts = []
            for cell_type, values in arrays.items():
                if cell_type in (int, float):
                    texts.append(_format_numbers(values, target))
                elif cell_type is date and has_timestamps:
                    texts.append(join_text(values.cast(pa.string()), " 00:00:00"))
                else:
                    texts.append(values.cast(pa.string()))
            chunks.append(reduce(pc.coalesce, texts[1:] or texts))
        return pa.concat_arrays(chunks)

    def find_numbers(self) -> pa.Array:
        """Return a mask of the cells to which no decimal mark applies.

        These are number cells, and text such as `2.5` unless the column has text such as `2.500`.
        """
        texts = [arrays.get(str, arrays[NoneType]) for arrays in self._blocks]
        is_ambiguous = any(match_full(text, _AMBIGUOUS_NUMBER).true_count for text in texts)
        chunks = [pa.nulls(0, pa.bool_())]
        for arrays, text in zip(self._blocks, texts, strict=True):
            masks = [arrays[key].is_valid() for key in (NoneType, int, float) if key in arrays]
            if not is_ambiguous:
                masks.append(match_full(text, _PLAIN_NUMBER))
            chunks.append(reduce(pc.or_, masks))
        return pa.concat_arrays(chunks)

    def _build_array(self, cell_type: type, cells: Sequence[Any]) -> pa.Array:
        """Return `cells`, which are of `cell_type` or None, as floats, dates or text."""
        if cell_type in (int, float):
            return pa.array(cells, pa.float64())
        if cell_type is str:
            return pa.array(cells, pa.string())
        if cell_type is bool:
            return pa.array(cells, pa.bool_()).cast(pa.string())
        if cell_type is date:
            return pa.array(cells, pa.date32())
        if cell_type in (datetime, time):
            arrow_type = pa.timestamp("us") if cell_type is datetime else pa.time64("us")
            text = pa.array(cells, arrow_type).cast(pa.string())
            text = pc.replace_substring(text, ".000000", "")
            if b"." in get_data_bytes(text):
                text = pc.replace_substring_regex(text, r"(\.[0-9]{3})000$", r"\1")
            return text
        texts: list[str | None] = [None] * len(cells)
        for index, cell in enumerate(cells):
            if cell is not None:
                texts[index] = self._format_rare_cell(self.row_count + index, cell)
        return pa.array(texts, pa.string())

    def _format_rare_cell(self, row_index: int, cell: timedelta | CellError | NegativeDate) -> str:
        if isinstance(cell, timedelta):
            return _format_duration(cell)
        if isinstance(cell, CellError):
            self.errors[row_index] = _ERROR_TEXTS.get(cell.value, cell.value)
            return self.errors[row_index]
        if cell.serial > -1:
            return _format_duration(timedelta(days=cell.serial))
        self.invalid_dates[row_index] = f"{cell.serial:.15g}"
        return self.invalid_dates[row_index]


def _format_duration(duration: timedelta) -> str:
    """Format `duration` as Excel's `[hh]:mm:ss` does, with any milliseconds."""
    sign = "-" if duration < timedelta() else ""
    seconds, milliseconds = divmod(round(abs(duration) / _MILLISECOND), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    fraction = f".{milliseconds:03}" if milliseconds else ""
    return f"{sign}{hours:02}:{minutes:02}:{seconds:02}{fraction}"


def _format_numbers(numbers: pa.Array, target: DataType) -> pa.Array:
    text = numbers.cast(pa.string())
    is_long = pc.and_not(text.is_valid(), match_full(text, _SHORT_NUMBER))
    if target.is_float:
        is_long = pc.and_(is_long, pc.match_substring(text, "e").fill_null(FALSE))
    if not is_long.true_count:
        return text
    long_numbers = numbers.filter(is_long).to_pylist()
    formatted = [_format_long_number(number, target) for number in long_numbers]
    return pc.replace_with_mask(text, is_long, pa.array(formatted, pa.string()))


def _format_long_number(number: float, target: DataType) -> str:
    """Excel has 15 significant digits, so any more are floating-point error, with one exception.

    Excel never stores an integer whose 16th digit is not zero; that is another program's value.
    """
    magnitude = abs(number)
    if magnitude < _MIN_16_DIGIT_INTEGER:
        if round(number, 9) == number:
            # The shortest digits that identify it: a fixed precision would add binary noise.
            return format(Decimal(repr(number)).normalize(), "f")
    elif magnitude < _MAX_EXACT_INTEGER and number.is_integer() and number % 10:
        return str(int(number))
    return repr(number) if target.is_float else f"{number:.15g}"
