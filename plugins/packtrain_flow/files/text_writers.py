"""The base of the text writers, and the writers of fixed-width text and JSON Lines."""

import codecs
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import TaskError, format_unknown_name
from packtrain_flow.conversion.array_builders import get_data_bytes, join_text, quote_value
from packtrain_flow.conversion.to_text import (
    format_json,
    format_values,
    is_number_type,
    normalize_array,
)
from packtrain_flow.files.byte_widths import encode_values
from packtrain_flow.files.column_binding import normalize_name
from packtrain_flow.files.parallel import run_in_order
from packtrain_flow.files.repeated_headers import find_header_rows
from packtrain_flow.files.settings import WriteFile
from packtrain_flow.files.text_file import (
    ANY_LINE_END,
    TextFile,
    escape_undefined_bytes,
    is_windows_code_page,
)
from packtrain_flow.files.writer import UnwritableError, Writer
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar
lazy from packtrain_sql.arrow.array_literals import to_json_text

_SLICE_ROWS = 16_384
_TAIL_SIZE = 64


class FormattedRows(NamedTuple):
    """The `lines` of some rows, without line ends, and any `fields` that their writer retains."""

    lines: pa.Array
    fields: Sequence[pa.Array] = ()


class TextWriter(Writer):
    """Encodes and writes the lines of a subclass's `format_rows`.

    With `append`, it adopts the line end and layout of an existing `target`.
    """

    def __init__(self, target: Path, schema: pa.Schema, settings: WriteFile, append: bool) -> None:
        super().__init__(target, schema, settings)
        self.column_names: list[str] = schema.names
        self.line_end = "\n" if settings.line_end is None else settings.line_end
        self._file: BinaryIO | None = None
        self._passes_undefined_bytes = settings.lenient and is_windows_code_page(settings.encoding)
        error_handler = "surrogateescape" if self._passes_undefined_bytes else "strict"
        self._encoder = codecs.getincrementalencoder(settings.encoding)(error_handler)
        self._pending_prefix = ""
        """Text to write before the first appended row, such as a missing line end."""
        is_appending = append and target.is_file() and target.stat().st_size > 0
        target_has_text = is_appending and self._adopt_existing_file()
        self.validate_settings()
        byte_order_mark = self._encode("")
        header = self.format_header() if settings.header and self.column_names else ""
        self._header_bytes = byte_order_mark + self._encode(settings.preamble + header)
        self.header_size = len(self._header_bytes)
        if target_has_text:
            self._pending_prefix += settings.preamble
        elif is_appending:
            self.header_size = len(byte_order_mark)

    @abstractmethod
    def format_rows(self, batch: pa.RecordBatch) -> FormattedRows:
        """Return a line for each row of `batch`. Several threads may call this at once."""

    def format_header(self) -> str:
        """Return the header with its line end, or the empty string if the format has none."""
        return ""

    def validate_settings(self) -> None:
        """Raise if the settings are invalid for the columns."""

    @abstractmethod
    def adopt_layout(self, first_line: str) -> None:
        """Adopt the layout of the append target, which starts with `first_line`, or raise."""

    def open(self, staged_path: Path) -> None:
        self._file = staged_path.open("wb")
        self._file.write(self._header_bytes)

    def write(self, batch: pa.RecordBatch) -> None:
        assert self._file
        slices = [batch.slice(start, _SLICE_ROWS) for start in range(0, len(batch), _SLICE_ROWS)]
        jobs = (partial(self._format_slice, rows) for rows in slices)
        with closing(run_in_order(jobs)) as results:
            for rows in slices:
                self._raise_if_interrupted()
                try:
                    formatted, data = next(results)
                except UnwritableError:
                    self.format_rows(rows)  # raises it again, with the current `row_count`
                    raise
                if self._pending_prefix or self.settings.encoding != "utf-8":
                    data = self._encode(self._pending_prefix + data.decode(), rows)
                    self._pending_prefix = ""
                self._file.write(data)
                self.row_count += len(rows)
                self.on_rows_written(formatted)

    def _format_slice(self, rows: pa.RecordBatch) -> tuple[FormattedRows, bytes]:
        formatted = self.format_rows(rows)
        return formatted, get_data_bytes(join_text(formatted.lines, self.line_end))

    def on_rows_written(self, formatted: FormattedRows) -> None:
        """Called when the lines of `formatted` are in the file."""

    def finish(self) -> None:
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _format_columns(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        columns = {name: format_values(batch[name], self.settings) for name in self.column_names}
        for name, text in columns.items():
            if b"\0" in get_data_bytes(text):
                self._reject_values(
                    name, text, pc.match_substring(text, "\0"), "contains a NUL character"
                )
        return columns

    def _encode(self, text: str, rows: pa.RecordBatch | None = None) -> bytes:
        """Encode `text`. If that fails, search `rows`, its source, for the column to report."""
        if self._passes_undefined_bytes:
            text = escape_undefined_bytes(text)
        try:
            return self._encoder.encode(text)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
        reason = f"has {character!r}, which the 'encoding' {self.settings.encoding} lacks"
        if rows is not None:
            for name, values in self._format_columns(rows).items():
                self._reject_values(name, values, pc.match_substring(values, character), reason)
        raise TaskError(f"{self.target}: the header or delimiter {reason}")

    def _adopt_existing_file(self) -> bool:
        """Adopt the line end and layout of `target`. Return False if it has only blank lines."""
        encoding = self.settings.encoding
        text_file = TextFile(self.target, encoding, None, self.settings.lenient)
        with closing(text_file.read_segments()) as segments:
            sample = next(segments, b"").decode()
        if self.settings.line_end is None and (match := re.search(ANY_LINE_END, sample)):
            self.line_end = match[0]
        byte_order_mark = "".encode(encoding)
        mark_size = len(byte_order_mark)
        with self.target.open("rb") as file:
            if mark_size in (2, 4) and file.read(mark_size) != byte_order_mark:
                raise self._build_append_error(
                    f"set 'encoding' to {encoding}-be or {encoding}-le, to match its byte order"
                )
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_SIZE))
            tail = file.read()
        if not sample.strip():
            return False
        if self.settings.lenient:  # one file may have several layouts, such as header and detail
            return True
        sample = sample.removeprefix(self.settings.preamble).lstrip("\r\n")
        self.adopt_layout(re.split(ANY_LINE_END, sample, maxsplit=1)[0])
        line_ends = tuple(end.encode(encoding)[mark_size:] for end in ("\n", "\r", self.line_end))
        if not tail.endswith(line_ends):
            self._pending_prefix = self.line_end
        return True

    def _ensure_columns_exist(self, setting: str, names: Iterable[str]) -> None:
        valid_names = set(map(normalize_name, self.column_names))
        for name in names:
            if normalize_name(name) not in valid_names:
                reason = format_unknown_name("column", name, self.column_names)
                raise TaskError(f"{self.target}: '{setting}' has an {reason}")


class FixedWidthWriter(TextWriter):
    """Numbers are right-aligned, and all other values are left-aligned."""

    @property
    def _widths(self) -> dict[str, int]:
        """The width of each column, or 0 if the settings have none."""
        widths = {normalize_name(name): width for name, width in self.settings.widths.items()}
        return {name: widths.get(normalize_name(name), 0) for name in self.column_names}

    def validate_settings(self) -> None:
        self._ensure_columns_exist("widths", self.settings.widths)
        required_names = self.column_names[:-1] if self.settings.lenient else self.column_names
        widths = self._widths
        if missing_names := [name for name in required_names if not widths[name]]:
            raise TaskError(f"{self.target}: 'widths' lacks {', '.join(missing_names)}")

    def adopt_layout(self, first_line: str) -> None:
        self.validate_settings()
        if self.settings.header:
            expected = self.format_header().removesuffix(self.line_end).rstrip()
            if not first_line.casefold().startswith(expected.casefold()):
                raise self._build_append_error(
                    f"its header is {quote_value(first_line)}, not {quote_value(expected)}"
                )
        record_width = sum(self._widths.values())
        if self.line_end and len(first_line.rstrip()) > record_width:
            raise self._build_append_error(
                f"its lines have {len(first_line)} characters, not {record_width}"
            )

    def format_header(self) -> str:
        fields = []
        for name, width in self._widths.items():
            name_width = self._measure_values(pa.array([name], pa.string()))[0].as_py()
            if name_width > width and not self.settings.lenient:
                hint = "increase it in 'widths', or set 'header: false'"
                raise TaskError(f"{self.target}: the name '{name}' is wider than {width}; {hint}")
            fields.append(name[: width or None] + " " * (width - name_width))
        return "".join(fields) + self.line_end

    def format_rows(self, batch: pa.RecordBatch) -> FormattedRows:
        fields = []
        widths = self._widths
        columns = self._format_columns(batch)
        self._reject_header_values(columns)
        for name, text in columns.items():
            text = text.fill_null(to_string_scalar(self.settings.null_value))
            width = widths[name]
            if not width:  # ragged right
                fields.append(text)
                continue
            lengths = self._measure_values(text)
            is_too_long = pc.greater(lengths, to_int_scalar(width))
            self._reject_values(name, text, is_too_long, f"is wider than {width}")
            if not self.settings.lenient:
                data = get_data_bytes(text)
                if b"\n" in data or b"\r" in data:
                    has_line_break = pc.match_substring_regex(text, "[\r\n]")
                    self._reject_values(name, text, has_line_break, "has a line break")
            is_number = is_number_type(batch[name].type)
            if self.settings.width_unit == "bytes":
                padding_lengths = pc.subtract(to_int_scalar(width), lengths)
                padding = pc.binary_repeat(to_string_scalar(" "), padding_lengths)
                fields += [padding, text] if is_number else [text, padding]
            else:
                pad = pc.utf8_lpad if is_number else pc.utf8_rpad
                fields.append(pad(text, width))
        return FormattedRows(join_text(*fields))

    def _reject_header_values(self, columns: dict[str, pa.Array]) -> None:
        """Reject the rows that a reader would skip as a page header. No quotes can mark them."""
        if not self.settings.header or self.settings.lenient or len(columns) < 2:
            return
        name, text = next(iter(columns.items()))
        indices = pa.arange(0, len(text))
        if header_indices := find_header_rows(list(columns.values()), indices, self.column_names):
            is_header = pc.is_in(indices, pa.array(header_indices, pa.int64()))
            reason = "is in a row that equals the header; filter it out, or set 'header: false'"
            self._reject_values(name, text, is_header, reason)

    def _measure_values(self, text: pa.Array) -> pa.Array:
        """Return the length of each value of `text` in `width_unit`."""
        if self.settings.width_unit == "bytes":
            return pc.binary_length(encode_values(text, self.settings.encoding))
        return pc.utf8_length(text)


class JsonLinesWriter(TextWriter):
    """Writes one JSON object on each line, with every column as a key."""

    def adopt_layout(self, first_line: str) -> None:
        if not first_line.lstrip().startswith("{") or not first_line.rstrip().endswith("}"):
            raise self._build_append_error("its first line is not a JSON object")

    def format_rows(self, batch: pa.RecordBatch) -> FormattedRows:
        parts = []
        separator = "{"
        for name in self.column_names:
            values = self._format_json_values(self.schema.field(name), normalize_array(batch[name]))
            parts += [
                f"{separator}{format_json(name)}:",
                values.fill_null(to_string_scalar("null")),
            ]
            separator = ","
        return FormattedRows(join_text(*parts, "}"))

    def _format_json_values(self, field: pa.Field, values: pa.Array) -> pa.Array:
        name = field.name
        logical_type = get_logical_type(field) if values.type == pa.string() else None
        if logical_type is LogicalType.ARRAY:
            return _join_json_lines(to_json_text(values, field))
        if logical_type is LogicalType.JSON:
            return _join_json_lines(values)
        if (
            is_number_type(values.type)
            or values.type == pa.bool_()
            or pa.types.is_nested(values.type)
        ):
            text = format_values(values)
            if pa.types.is_floating(values.type):
                self._reject_values(
                    name, text, pc.invert(pc.is_finite(values)), "is not a number in JSON"
                )
            return text
        text = format_values(values, self.settings)
        data = get_data_bytes(text)
        for code in (*b'\\"', *range(32)):  # the backslash first, since each escape adds one
            if code in data:
                text = pc.replace_substring(text, chr(code), format_json(chr(code))[1:-1])
        return join_text('"', text, '"')


def _join_json_lines(text: pa.Array) -> pa.Array:
    """Put each JSON value of `text` on one line. Valid JSON has line breaks only between tokens."""
    data = get_data_bytes(text)
    if b"\n" in data or b"\r" in data:
        return pc.replace_substring_regex(text, r"[\r\n]\s*", "")
    return text
