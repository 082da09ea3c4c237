"""A step's settings for rows that fail, and the columns that its `errors` output adds."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.model import Settings
from packtrain_flow.files import Disposition, OnTruncation
from packtrain_sql.arrow.scalars import to_int_scalar

ERROR_COLUMNS = frozendict(
    error_source=pa.string(),
    error_line=pa.int64(),
    error_column=pa.string(),
    error_reason=pa.string(),
)


class ErrorCodes(Settings):
    """Adds the columns named by `code` and `position`, for a table that logs errors by number."""

    short_form = "error"

    error: int
    truncation: int | None = None
    code: str = "error_code"
    position: str = "error_position"

    def build_columns(
        self, failed_columns: pa.Array, is_truncation: pa.Array | None, names: Sequence[str]
    ) -> dict[str, pa.Array]:
        """Return the code and position columns for rows that failed in `failed_columns`.

        The position is the 1-based index of the failed column in `names`, or 0 if it is absent.
        """
        codes = pa.repeat(to_int_scalar(self.error), len(failed_columns))
        if is_truncation is not None and self.truncation is not None:
            codes = pc.if_else(is_truncation, to_int_scalar(self.truncation), codes)
        indices = pc.index_in(failed_columns, pa.array(names, pa.string())).cast(pa.int64())
        positions = pc.add(indices, to_int_scalar(1)).fill_null(to_int_scalar(0))
        return {self.code: codes, self.position: positions}


class ErrorSettings(Settings):
    """The keys of a step that specify what happens to a row that fails."""

    on_error: Disposition = "fail"
    on_truncation: OnTruncation | None = None
    error_codes: ErrorCodes | None = None

    @property
    def error_columns(self) -> dict[str, pa.DataType]:
        """The columns that the `errors` output adds to each row."""
        columns = dict(ERROR_COLUMNS)
        if self.error_codes:
            columns[self.error_codes.code] = pa.int64()
            columns[self.error_codes.position] = pa.int64()
        return columns
