"""Splitting delimited text into fields: with Arrow where it is exact, and otherwise in Python."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from packtrain_flow.conversion.array_builders import combine_chunks, contains_pattern
from packtrain_flow.files.delimited.escapes import EscapeCodec
from packtrain_flow.files.header_detection import Row
from packtrain_flow.files.text_file import ANY_LINE_END, TextFile, count_line_ends
from packtrain_sql.arrow.scalars import to_int_scalar

_SUBSTITUTE_DELIMITER = "\x1f"
"""Replaces a delimiter of several bytes, which Arrow does not support."""
_MAX_SCANNED_LINES = 200_000


class SplitResult(NamedTuple):
    """The rows of one segment of a file."""

    fields: list[pa.Array]
    """The rows that Arrow split, which all have the expected number of fields."""
    lines: pa.Array
    other_rows: list[Row]
    """The rows that were split in Python."""
    next_line: int
    remainder: bytes
    """The start of a record whose quote is still open at the end of the segment."""

    def shift_lines(self, line_count: int) -> Self:
        """Return these rows with `line_count` added to each line number."""
        return self._replace(
            lines=pc.add(self.lines, to_int_scalar(line_count)),
            other_rows=[row._replace(line=row.line + line_count) for row in self.other_rows],
            next_line=self.next_line + line_count,
        )


class UnclosedQuoteError(Exception):
    """The record that starts on `line` has a quote with no valid end."""

    def __init__(self, line: int) -> None:
        self.line = line


class FieldSplitter:
    """Splits the text of `file` at `delimiter`. An empty `quote` disables quoting.

    Arrow's parser accepts invalid quoting, so it receives only text that a pattern has validated.
    Text that contains the `escape` character is always split in Python.
    """

    def __init__(self, file: TextFile, delimiter: str, quote: str, escape: str | None) -> None:
        self.file = file
        self.delimiter = delimiter
        self._quote = quote
        self._escapes = EscapeCodec(escape, delimiter, quote) if escape else None
        self._arrow_delimiter = delimiter if len(delimiter.encode()) == 1 else _SUBSTITUTE_DELIMITER
        separator = re.escape(delimiter)
        line_end = file.line_end_pattern
        self._line = re.compile(f"(.*?)(?:{line_end})", re.DOTALL)
        self._line_end = re.compile(line_end)
        unquoted_value = ".*?"
        if escape:
            escape = re.escape(escape)
            unquoted_value = f"(?:{escape}.|[^{escape}])*?"
        # In both field patterns, group 1 is the value, and group 2 the delimiter that follows it.
        self._unquoted_field = re.compile(
            f"({unquoted_value})(?:({separator})|{line_end})", re.DOTALL
        )
        if quote:
            quote = re.escape(quote)
            padding = "" if " " in delimiter else " *"
            literal_text = f"[^{quote}{escape or ''}]*+"
            escaped_text = f"{quote}{quote}"
            if escape:
                escaped_text += f"|{escape}(?s:.)"
            value = f"{literal_text}(?:(?:{escaped_text}){literal_text})*+"
            self._quoted_value = re.compile(f"{quote}{value}{quote}")
            self._opening_quote = re.compile(f"{padding}{quote}")
            self._quoted_field = re.compile(
                f"({value}){quote}(?:{padding}(?:({separator})|({line_end})))?"
            )

    def split_single_lines(self, data: bytes, field_count: int) -> SplitResult | None:
        """Split `data` with Arrow, from line 0, or return None unless each line is a record.

        This is valid only if `data` starts outside quotes, but is harmless to try on any segment.
        """
        has_quotes = self._has_quotes(data)
        if not self._can_use_arrow(data, has_quotes):
            return None
        if has_quotes and not contains_pattern(data, self._build_valid_pattern(multiline=False)):
            return None
        return self._split_with_arrow(data, 0, field_count)

    def split(self, data: bytes, first_line: int, field_count: int) -> SplitResult:
        """Split `data`, which `split_single_lines` has declined.

        It starts with a record on `first_line`, and ends with a line end.
        """
        if self._has_quotes(data) and self._can_use_arrow(data, has_quotes=True):
            line_offsets, end = _find_record_starts(data, self._quote.encode())
            if end and contains_pattern(data[:end], self._build_valid_pattern(multiline=True)):
                start_lines = pc.add(pa.array(line_offsets, pa.int64()), to_int_scalar(first_line))
                result = self._split_with_arrow(data[:end], first_line, field_count, start_lines)
                return result._replace(remainder=data[end:])
        text = data.decode()
        rows = []
        next_line = first_line
        offset = 0
        for row, next_line, offset in self.parse_rows(text, first_line):  # noqa: B007
            rows.append(row)
        no_fields = [pa.nulls(0, pa.string())] * field_count
        return SplitResult(
            no_fields, pa.nulls(0, pa.int64()), rows, next_line, text[offset:].encode()
        )

    def parse_rows(self, text: str, first_line: int) -> Iterator[tuple[Row, int, int]]:
        """Yield each complete record of `text`, with the line and the offset that follow it."""
        line = first_line
        start = 0
        while match := self._line.match(text, start):
            has_escape = self._escapes and self._escapes.character in match[1]
            if has_escape or (self._quote and self._quote in match[1]):
                parsed = self._parse_quoted_row(text, start, line)
                if parsed is None:
                    return
                row, end = parsed
                line += len(self._line_end.findall(text, start, end))
            else:
                row = Row(line, [field or None for field in match[1].split(self.delimiter)])
                end = match.end()
                line += 1
            start = end
            yield row, line, end

    def remove_quoted_values(self, record: str) -> str:
        """Return `record` without its quoted values and their quotes."""
        return self._quoted_value.sub("", record)

    def _parse_quoted_row(self, text: str, start: int, line: int) -> tuple[Row, int] | None:
        """Return the row at `start` and its end offset, or None if `text` ends within it."""
        fields: list[str | None] = []
        offset = start
        while True:
            if self._quote and (opening := self._opening_quote.match(text, offset)):
                match = self._quoted_field.match(text, opening.end())
                if not match:
                    return None
                if not (match[2] or match[3]):
                    return self._parse_misquoted_row(text, start, match.end(), line)
                fields.append(self._decode_quoted(match[1]))
            elif match := self._unquoted_field.match(text, offset):
                fields.append(self._decode_unquoted(match[1]))
            else:
                return None
            offset = match.end()
            if not match[2]:
                return self._build_row(line, fields), offset

    def _decode_quoted(self, text: str) -> str:
        if self._escapes:
            return self._escapes.decode_quoted(text)
        return text.replace(self._quote * 2, self._quote)

    def _decode_unquoted(self, text: str) -> str | None:
        if self._escapes:
            return self._escapes.decode_unquoted(text)
        return text or None

    def _build_row(self, line: int, fields: list[str | None]) -> Row:
        if self._escapes and any("\0" in field for field in fields if field):
            printable_fields = [field and field.replace("\0", r"\0") for field in fields]
            return Row(line, printable_fields, "text cannot contain a NUL character")
        return Row(line, fields)

    def _parse_misquoted_row(
        self, text: str, start: int, quote_end: int, line: int
    ) -> tuple[Row, int]:
        """Reject one row, or raise if the quote spans lines: row boundaries are then unknown."""
        match = self._line.match(text, start)
        if not match or match.end() <= quote_end:
            raise UnclosedQuoteError(line)
        hint = "double the quotes inside a value, or set quote: ''"
        if not self._escapes and f"\\{self._quote}" in match[1]:
            hint = "set escape: '\\' if a backslash escapes the quotes inside a value"
        error = f"text follows a closing quote; {hint}"
        return Row(line, [*match[1].split(self.delimiter)], error), match.end()

    def _has_quotes(self, data: bytes) -> bool:
        return bool(self._quote) and self._quote.encode() in data

    def _can_use_arrow(self, data: bytes, has_quotes: bool) -> bool:
        if data.startswith(codecs.BOM_UTF8):  # here it is data, but Arrow would drop it
            return False
        if self._escapes and self._escapes.character.encode() in data:
            return False
        if self.file.is_cr_data and b"\r" in data and contains_pattern(data, r"\r[^\n]"):
            return False
        is_substituted = self._arrow_delimiter != self.delimiter
        if is_substituted and (has_quotes or _SUBSTITUTE_DELIMITER.encode() in data):
            return False
        line_end = self.file.line_end
        if line_end is None:
            return True
        if line_end not in (b"\n", b"\r", b"\r\n"):
            return False
        return self.file.count_lines(data) == count_line_ends(data)

    def _build_valid_pattern(self, *, multiline: bool) -> str:
        """Return a pattern for a sequence of correctly quoted records.

        With `multiline`, a quoted value may span lines, but an unquoted one cannot have a quote.
        """
        quote = f"\\x{ord(self._quote):02x}"
        separator = f"\\x{ord(self.delimiter):02x}"
        if multiline:
            quoted_value = f"[^{quote}]*"
            unquoted_value = rf"[^{quote}{separator}\r\n]*"
        else:
            padding = "" if self.delimiter == " " else " *"
            quoted_value = rf"[^{quote}\r\n]*"
            unquoted_value = rf"{padding}(?:[^ {quote}{separator}\r\n][^{separator}\r\n]*)?"
        field = f"(?:(?:{quote}{quoted_value}{quote})+|{unquoted_value})"
        return f"^(?:{field}(?:{separator}{field})*(?:{ANY_LINE_END}))*$"

    def _split_with_arrow(
        self, data: bytes, first_line: int, field_count: int, start_lines: pa.Array | None = None
    ) -> SplitResult:
        """If a record spans lines, `start_lines` has the line of each record and of the next."""
        irregular_rows: dict[int, str] = {}

        def collect_irregular_row(row: Any) -> str:
            irregular_rows[row.number - 1] = row.text.replace(self._arrow_delimiter, self.delimiter)
            return "skip"

        if self._arrow_delimiter != self.delimiter:
            data = data.replace(self.delimiter.encode(), _SUBSTITUTE_DELIMITER.encode())
        names = [str(position) for position in range(field_count)]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=self._arrow_delimiter,
                quote_char=self._quote or False,
                newlines_in_values=start_lines is not None,
                ignore_empty_lines=False,
                invalid_row_handler=collect_irregular_row,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        if start_lines is None:
            start_lines = pa.arange(first_line, first_line + len(table) + len(irregular_rows) + 1)
        lines = start_lines[:-1]
        other_rows = []
        if irregular_rows:
            irregular_lines = lines.take(pa.array(irregular_rows, pa.int64()))
            lines = lines.filter(pc.invert(pc.is_in(lines, irregular_lines)))
            line_end = (self.file.line_end or b"\n").decode()
            for text, line in zip(
                irregular_rows.values(), irregular_lines.to_pylist(), strict=True
            ):
                other_rows.append(next(self.parse_rows(text + line_end, line))[0])
        fields = [combine_chunks(column) for column in table.columns]
        return SplitResult(fields, lines, other_rows, start_lines[-1].as_py(), b"")


def _find_record_starts(data: bytes, quote: bytes) -> tuple[list[int], int]:
    """Return the zero-based lines of `data` that start outside quotes, and the last offset."""
    if count_line_ends(data) > _MAX_SCANNED_LINES:
        return [0], 0
    lines = data.splitlines(keepends=True)
    starts = [0]
    quote_parity = 0
    for next_index, line in enumerate(lines, 1):
        quote_parity ^= line.count(quote) & 1
        if not quote_parity:
            starts.append(next_index)
    return starts, len(data) - sum(map(len, lines[starts[-1] :]))
