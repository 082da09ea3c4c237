"""Reading delimited text."""

import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import TaskError
from packtrain_flow.conversion.array_builders import join_text
from packtrain_flow.files.column_binding import bind_by_position
from packtrain_flow.files.delimited.dialect_detection import (
    build_unclosed_quote_error,
    detect_dialect,
    read_at_least,
)
from packtrain_flow.files.delimited.field_splitter import SplitResult, UnclosedQuoteError
from packtrain_flow.files.delimited.merged_rows import find_merged_rows, mask_merge_candidates
from packtrain_flow.files.header_detection import Row, bind_header
from packtrain_flow.files.parallel import run_in_order
from packtrain_flow.files.settings import ReadFile
from packtrain_flow.files.text_block import TextBlock
from packtrain_flow.files.text_file import MAX_RECORD_SIZE, build_record_size_error
from packtrain_flow.files.text_reader import TextReader
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar

_TAIL_SIZE = 64 << 10
_ALL_COLUMNS = ""
"""The key in `warnings` of a warning about entire rows."""


class _SplitAttempt(NamedTuple):
    """A segment, and the `result` of `split_single_lines` for it."""

    data: bytes
    result: SplitResult | None


class DelimitedReader(TextReader):
    """Detects the dialect of the file at `path`, and reads the rows below its header."""

    def __init__(self, path: Path, settings: ReadFile) -> None:
        self._dialect = dialect = detect_dialect(path, settings)
        if dialect.rows:
            columns = bind_header(path, self.unit, dialect.rows, dialect.header_index, settings)
        else:
            columns = bind_by_position(path, 0, settings)
        super().__init__(path, settings, columns)
        self.is_empty = not dialect.rows
        self._delimiter = dialect.splitter.delimiter
        if self._delimiter == ",":
            self.default_decimal_mark = "."
        table = dialect.rows[dialect.header_index :]
        data_rows = table[1:] if settings.header else table
        self._column_count = len({column.position for column in columns})
        self._max_field_count = self._get_max_field_count(table, data_rows)
        self._expected_field_count = self._max_field_count
        """The number of fields in the rows that Arrow splits. Other rows take the slow path."""
        if data_rows and len(data_rows[0].fields) == self._column_count:
            self._expected_field_count = self._column_count
        if settings.trim is None:
            self.trims_text = bool(data_rows) and all(map(_has_space_after_delimiters, table[:2]))
        if not table:
            self.title_row_count = settings.skip_rows or 0
        elif settings.header:
            self.title_row_count = table[0].line - 1
            self.header_fields = table[0].fields[: self._column_count]
        else:
            self.title_row_count = dialect.first_data_line - 1

    def _get_max_field_count(self, table: list[Row], data_rows: list[Row]) -> int:
        """Allow trailing delimiters if the header has them, or every sampled row does.

        In any other file, they may indicate that the fields of a row have shifted.
        """
        field_count = self._column_count
        if self.settings.lenient:
            return field_count
        if table and self.settings.header:
            field_count = max(field_count, len(table[0].fields))
        is_uniform = len({len(row.fields) for row in data_rows}) == 1
        if is_uniform and data_rows[0].width <= self._column_count:
            field_count = max(field_count, len(data_rows[0].fields))
        return field_count

    def exclude_header_values(self, block: TextBlock, lines: pa.Array) -> pa.Array:
        """A row that equals the header is data if only its first field is quoted differently."""
        assert block.get_raw_lines
        quote = self.settings.quote
        if not quote:
            return lines
        raw_rows = block.get_raw_lines(lines)
        is_first_quoted = pc.starts_with(raw_rows, quote)
        if self._is_header_quoted:
            is_marked = pc.invert(is_first_quoted)
            quoted_field_count = self._column_count - 1
        else:
            is_marked = is_first_quoted
            quoted_field_count = 1
        quote_counts = pc.count_substring(raw_rows, quote)
        is_marked = pc.and_(
            is_marked, pc.equal(quote_counts, to_int_scalar(2 * quoted_field_count))
        )
        return lines.filter(pc.invert(is_marked))

    @cached_property
    def _is_header_quoted(self) -> bool:
        file = self._dialect.splitter.file
        with closing(file.read_segments(self.title_row_count)) as segments:
            return next(segments).startswith(self.settings.quote.encode())

    def find_null_records(self, block: TextBlock, blank_lines: pa.Array) -> pa.Array:
        """A blank line with all its delimiters is a record, except in a report or a spreadsheet."""
        records = self._select_complete_lines(block, blank_lines)
        if not len(records) or (self.title_row_count and not self._is_marked_as_export):
            return records[:0]
        if not self._has_spreadsheet_padding:
            self._warn_of_blank_row(records[0], "is read as NULLs")
            return records
        if not self._tail.endswith("\r\n"):
            self._warn_of_blank_row(records[0], "at the end of the file is skipped")
        return records[:0]

    def _select_complete_lines(self, block: TextBlock, blank_lines: pa.Array) -> pa.Array:
        """Return those of `blank_lines` in `block` that have all their delimiters."""
        assert block.get_raw_lines
        delimiter_counts = pc.count_substring(block.get_raw_lines(blank_lines), self._delimiter)
        is_complete = pc.equal(delimiter_counts, to_int_scalar(self._max_field_count - 1))
        return blank_lines.filter(is_complete)

    def _warn_of_blank_row(self, line: pa.Scalar, outcome: str) -> None:
        message = (
            f"{self.path}, line {line}: a row with no values {outcome}; "
            "set 'blank_rows' to skip if such rows are spacing, or to keep if they are data"
        )
        self.warnings = {_ALL_COLUMNS: message, **self.warnings}

    @cached_property
    def _tail(self) -> str:
        """The last lines of the file, each with a line end, and without their delimiters."""
        with self.path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_SIZE))
            tail = file.read().decode(self.settings.encoding, "ignore")
        if not tail.endswith(("\n", "\r")):
            tail += "\r\n" if "\r\n" in tail else "\n"
        return tail.replace(self._delimiter, "")

    @cached_property
    def _has_spreadsheet_padding(self) -> bool:
        """True if blank rows end the file, as a spreadsheet saves a formatted range.

        They are records if they follow a fully quoted row, which is how `DelimitedWriter` marks
        them, or no row at all. Unless the lines end in CRLF, as Excel's do, they are also records
        if the table has other rows of NULLs.
        """
        is_crlf = self._tail.endswith("\r\n\r\n")
        if not self.settings.quote or not (is_crlf or self._tail.endswith(("\n\n", "\r\r"))):
            return False
        first_record_line, last_row = self._blank_row_scan
        if last_row is None or self._is_fully_quoted(last_row):
            return False
        return is_crlf or (first_record_line or 0) > last_row.lines[0].as_py()

    @cached_property
    def _is_marked_as_export(self) -> bool:
        """True if the title is a `preamble` of `DelimitedWriter`, above a table with NULL rows.

        The last row is then fully quoted. A spreadsheet would pad the title with delimiters.
        """
        with closing(self._dialect.splitter.file.read_segments()) as segments:
            first_line = next(segments).splitlines()[0]
        if not self.settings.quote or first_line.endswith(self._delimiter.encode()):
            return False
        _, last_row = self._blank_row_scan
        return last_row is None or self._is_fully_quoted(last_row)

    @cached_property
    def _blank_row_scan(self) -> tuple[int | None, TextBlock | None]:
        """The line of the first complete blank row, and the last row that has a value."""
        first_record_line = None
        last_row = None
        with closing(self.read_blocks()) as blocks:
            for block in blocks:
                is_blank = block.get_blank_mask()
                if is_blank is not None and first_record_line is None:
                    records = self._select_complete_lines(block, block.lines.filter(is_blank))
                    first_record_line = pc.min(records).as_py()
                # A row of spaces is not padding, so it counts as a row here.
                indices = pc.indices_nonzero(pc.coalesce(*block.fields).is_valid())
                if len(indices):
                    last_row = block.take(indices[-1:])
        return first_record_line, last_row

    def _is_fully_quoted(self, row: TextBlock) -> bool:
        """Return True if each field of the only row in `row` is quoted or NULL."""
        assert row.get_raw_lines
        raw_text = row.get_raw_lines(row.lines)[0].as_py()
        return not self._dialect.splitter.remove_quoted_values(raw_text).replace(
            self._delimiter, ""
        )

    def read_blocks(self) -> Generator[TextBlock]:
        if not self._dialect.rows:
            return
        line = self._dialect.first_data_line
        remainder = b""
        segments = self._dialect.splitter.file.read_segments(line - 1, self._expected_field_count)
        jobs = (partial(self._try_single_lines, segment) for segment in segments)
        with closing(segments), closing(run_in_order(jobs)) as attempts:
            while True:
                if remainder:
                    data, result = self._continue_record(remainder, line, attempts)
                elif attempt := next(attempts, None):
                    data = attempt.data
                    result = self._complete_split(attempt, line)
                else:
                    return
                block = self._build_block(result)
                get_raw_lines = partial(self._get_raw_lines, data, block.lines, result.next_line)
                line = result.next_line
                remainder = result.remainder
                block = block._replace(get_raw_lines=get_raw_lines)
                if len(block.lines):
                    self._reject_merged_rows(block, line)
                yield block

    def _try_single_lines(self, data: bytes) -> _SplitAttempt:
        result = self._dialect.splitter.split_single_lines(data, self._expected_field_count)
        return _SplitAttempt(data, result)

    def _complete_split(self, attempt: _SplitAttempt, line: int) -> SplitResult:
        """Return the rows of `attempt`, whose data starts with a record on `line`."""
        if attempt.result is not None:
            return attempt.result.shift_lines(line)
        try:
            return self._dialect.splitter.split(attempt.data, line, self._expected_field_count)
        except UnclosedQuoteError as error:
            raise build_unclosed_quote_error(self.path, error.line) from None

    def _continue_record(
        self, remainder: bytes, line: int, attempts: Iterator[_SplitAttempt]
    ) -> tuple[bytes, SplitResult]:
        """Split `remainder`, an incomplete record on `line`, with the data of the next `attempts`.

        Doubling the data makes the rescans of a long record linear.
        """
        segment = read_at_least((attempt.data for attempt in attempts), len(remainder))
        if len(remainder) > MAX_RECORD_SIZE:
            raise build_record_size_error(self.path, line, "; is a quote never closed?")
        data = remainder + segment
        result = self._complete_split(self._try_single_lines(data), line)
        if not segment and result.next_line == line:
            raise build_unclosed_quote_error(self.path, line)
        return data, result

    def _reject_merged_rows(self, block: TextBlock, next_line: int) -> None:
        """Raise if two quotes in `block`, which ends before `next_line`, may merge several rows."""
        settings = self.settings
        has_multiline_row = next_line - block.lines[0].as_py() > len(block.lines)
        if not has_multiline_row or settings.lenient or "quote" in settings.model_fields_set:
            return
        assert block.get_raw_lines
        fields = [field.fill_null(to_string_scalar("")) for field in block.fields]
        joined_rows = join_text(*fields, separator=self._delimiter)
        lines = block.lines.filter(mask_merge_candidates(joined_rows, self._delimiter, len(fields)))
        if not len(lines):
            return
        is_merged = find_merged_rows(
            block.get_raw_lines(lines), self._delimiter, settings.quote, len(fields)
        )
        if is_merged.true_count:
            raise TaskError(
                f"{self.path}, line {lines.filter(is_merged)[0]}: a quote encloses lines that are "
                "complete rows without it; set quote: '' if quotes are ordinary text, or "
                "quote: '\"' if this is one value"
            )

    def _get_raw_lines(
        self, data: bytes, lines: pa.Array, next_line: int, requested_lines: pa.Array
    ) -> pa.Array:
        """`lines` has the first line of each row of `data`, and `next_line` follows the last."""
        start_lines = [*lines.to_pylist(), next_line]
        end_lines = dict(pairwise(start_lines))
        # The parts alternate between a line and its line end.
        parts = re.split(f"({self._dialect.splitter.file.line_end_pattern})", data.decode())
        records = []
        for line in requested_lines.to_pylist():
            start = line - start_lines[0]
            end = end_lines[line] - start_lines[0]
            records.append("".join(parts[2 * start : 2 * end - 1]))
        return pa.array(records, pa.string())

    def _build_block(self, result: SplitResult) -> TextBlock:
        """Resize the rows of `result` with another field count, and merge all in file order."""
        block = TextBlock(result.fields, result.lines)
        other_rows = result.other_rows
        excess_fields = [
            field for field in block.fields[self._column_count :] if field.null_count < len(field)
        ]
        if excess_fields:
            is_long = pc.coalesce(*excess_fields).is_valid()
            long_rows = block.take(pc.indices_nonzero(is_long))
            values = zip(*(field.to_pylist() for field in long_rows.fields), strict=True)
            other_rows += map(Row, long_rows.lines.to_pylist(), map(list, values), strict=False)
            block = block.take(pc.indices_nonzero(pc.invert(is_long)))
        block = block._replace(fields=block.fields[: self._column_count])
        if not other_rows:
            return block
        lines, rows, errors = zip(*map(self._resize_row, other_rows), strict=True)
        other_fields = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
        row_errors = None
        if any(errors):
            row_errors = pa.array([None] * len(block.lines) + [*errors], pa.string())
        merged = TextBlock(
            [pa.concat_arrays(pair) for pair in zip(block.fields, other_fields, strict=True)],
            pa.concat_arrays([block.lines, pa.array(lines, pa.int64())]),
            row_errors,
        )
        return merged.take(pc.sort_indices(merged.lines))

    def _resize_row(self, row: Row) -> Row:
        """Give `row` one field for each column, as `short_rows` and `long_rows` specify."""
        line, fields, error = row
        field_count = len(fields)
        column_count = self._column_count
        if field_count == column_count:
            return row
        noun = "field" if field_count == 1 else "fields"
        mismatch = f"the row has {field_count} {noun}, not {column_count}"
        if field_count < column_count:
            if not error and self.settings.short_rows == "error" and row.values:
                error = f"{mismatch}; set 'short_rows: pad', or 'skip_footer' for a footer"
            return Row(line, fields + [None] * (column_count - field_count), error)
        is_excess_ignored = row.width <= column_count and (
            field_count <= self._max_field_count or not row.values
        )
        if not error and (is_excess_ignored or self.settings.long_rows == "cut"):
            return Row(line, fields[:column_count])
        if not error and self.settings.long_rows == "error":
            setting = "delimiter" if column_count == 1 else "long_rows"
            error = (
                f"{mismatch}; quote a value that contains {self._delimiter!r}, "
                f"or set 'skip_rows' or '{setting}'"
            )
        last_field = self._delimiter.join(field or "" for field in fields[column_count - 1 :])
        return Row(line, [*fields[: column_count - 1], last_field], error)


def _has_space_after_delimiters(row: Row) -> bool:
    """Return True if most fields after the first start with a space, as in a hand-edited file."""
    fields = [field for field in row.fields[1:] if field]
    return 2 * sum(field.startswith(" ") for field in fields) > len(fields)
