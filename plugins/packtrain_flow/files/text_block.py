"""A block of rows that a text or Excel reader has split into fields, but not yet converted."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.scalars import to_string_scalar


class TextBlock(NamedTuple):
    """Unconverted rows: an array for each field position, and the line of each row."""

    fields: Sequence[pa.Array]
    """Strings, or typed values that stand for the text which Arrow's cast gives for them."""
    lines: pa.Array
    row_errors: pa.Array | None = None
    """The error message of each malformed row, and NULL for the others."""
    number_masks: Mapping[int, pa.Array] = frozendict()
    """By position, the values that the file stores as numbers, to which no notation applies."""
    get_raw_lines: Callable[[pa.Array], pa.Array] | None = None
    """Returns the source text of the rows that start on a subset of `lines`."""
    omitted_line_count: int = 0
    """The number of blank lines among these rows that the parser has already dropped."""

    def take(self, indices: pa.Array) -> Self:
        """Return the rows at `indices`."""
        return type(self)(
            [field.take(indices) for field in self.fields],
            self.lines.take(indices),
            None if self.row_errors is None else self.row_errors.take(indices),
            {position: mask.take(indices) for position, mask in self.number_masks.items()},
            self.get_raw_lines,
        )

    def get_text(self, position: int) -> pa.Array:
        """Return the field at `position` as strings."""
        field = self.fields[position]
        return field if field.type == pa.string() else field.cast(pa.string())

    def get_text_fields(self) -> list[pa.Array]:
        """Return all fields as strings."""
        return list(map(self.get_text, range(len(self.fields))))

    def get_blank_mask(self) -> pa.Array | None:
        """Return which rows have only NULLs and spaces, or None. An empty string is a value."""
        is_blank = None
        for field in self.fields:
            is_empty = field.is_null()
            if field.type == pa.string():
                is_empty = pc.or_kleene(is_empty, pc.utf8_is_space(field))
            is_blank = is_empty if is_blank is None else pc.and_(is_blank, is_empty)
            if not is_blank.true_count:
                return None
        if is_blank is not None and self.row_errors is not None:
            is_blank = pc.and_(is_blank, self.row_errors.is_null())
        return is_blank

    def drop_rows(self, is_dropped: pa.Array) -> Self:
        """Return the rows for which `is_dropped` is false."""
        return self.take(pc.indices_nonzero(pc.invert(is_dropped)))

    def reject_rows(self, is_rejected: pa.Array, reason: str) -> Self:
        """Return all rows, with the error `reason` for those that `is_rejected` selects."""
        row_errors = self.row_errors
        if row_errors is None:
            row_errors = pa.nulls(len(self.lines), pa.string())
        return self._replace(
            row_errors=pc.if_else(is_rejected, to_string_scalar(reason), row_errors)
        )

    def drop_blank_rows(self) -> Self:
        """Return the rows that are not blank."""
        is_blank = self.get_blank_mask()
        if is_blank is None:
            return self
        return self.drop_rows(is_blank)
