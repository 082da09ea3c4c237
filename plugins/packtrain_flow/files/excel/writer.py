"""Writing an .xlsx workbook of one sheet."""

import re
import sys
from contextlib import ExitStack
from io import BytesIO
from operator import itemgetter
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

import pyarrow as pa
import pyarrow.compute as pc
import xlsxwriter
from xlsxwriter.exceptions import XlsxWriterException
from xlsxwriter.utility import xl_col_to_name

from packtrain.errors import TaskError
from packtrain_flow.conversion.array_builders import (
    get_data_bytes,
    get_max_byte_length,
    join_text,
    match_full,
    nullify_where,
)
from packtrain_flow.conversion.to_text import format_values, is_number_type, normalize_array
from packtrain_flow.files.column_binding import MAX_COLUMNS
from packtrain_flow.files.excel.archive import MAX_UNPACKED_SIZE
from packtrain_flow.files.excel.null_rows import build_markers
from packtrain_flow.files.excel.replacement import ensure_replaceable
from packtrain_flow.files.settings import WriteFile
from packtrain_flow.files.sheet_ranges import SheetRange, parse_range
from packtrain_flow.files.writer import Writer
from packtrain_sql.arrow.precise_times import (
    get_microsecond_type,
    has_nanoseconds,
    split_nanoseconds,
)
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar

MAX_ROWS = 1_048_576
MAX_CELL_LENGTH = 32_767
UNIX_EPOCH_SERIAL = 25_569
"""Excel's serial number for 1970-01-01."""
_FIRST_VALID_SERIAL = 61  # Excel's calendar has a 29 February 1900
_DAYS_TO_YEAR_10000 = 2_932_897  # from 1970
_MILLISECONDS_PER_DAY = 86_400_000
_SHEET_PART = "xl/worksheets/sheet1.xml"
_SLICE_ROWS = 8192
_STYLES = frozendict(
    header={"bold": True, "num_format": "@"},
    text={"num_format": "@"},
    integer={"num_format": "0"},
    date={"num_format": "yyyy-mm-dd"},
    datetime={"num_format": "yyyy-mm-dd hh:mm:ss"},
    time={"num_format": "hh:mm:ss"},
)
_UP_TO_15_DIGITS = "|".join(
    rf"[1-9][0-9]{{{integer_digits - 1}}}(\.[0-9]{{0,{15 - integer_digits}}}0*)?"
    for integer_digits in range(1, 16)
)
_EXACT_IN_EXCEL = rf"-?({_UP_TO_15_DIGITS}|0(\.0*[0-9]{{0,15}}0*)?)"
_XML_ESCAPES = frozendict({"&": "&amp;", "<": "&lt;", ">": "&gt;"}) | {
    chr(code): f"_x{code:04X}_" for code in (*range(9), *range(11, 32), 0xFFFE, 0xFFFF)
}


class ExcelWriter(Writer):
    """Builds a template with XlsxWriter, and generates the cells' XML with Arrow, in bulk."""

    def __init__(self, target: Path, schema: pa.Schema, settings: WriteFile) -> None:
        super().__init__(target, schema, settings)
        self._range = parse_range(settings.range) if settings.range else SheetRange()
        self._sheet_name = self._range.sheet or settings.sheet
        self._first_position = self._range.left or 0
        end_position = self._first_position + len(schema)
        if end_position > MAX_COLUMNS:
            raise TaskError(f"{target}: a sheet can have at most {MAX_COLUMNS:,} columns")
        if self._range.right is not None:
            self._range = self._range._replace(right=max(self._range.right, end_position))
        self._column_positions = list(range(self._first_position, end_position))
        self._row_offset = self._range.top + settings.header
        """The number of rows above the first data row."""
        try:  # validates the name
            xlsxwriter.Workbook(options={"in_memory": True}).add_worksheet(self._sheet_name)
        except XlsxWriterException as error:
            raise TaskError(f"{target}: {error}") from None
        self._exit_stack = ExitStack()
        self._sheet_stream: IO[bytes] = BytesIO()
        self._sheet_size = 0
        self._style_attributes: dict[str, str] = {}
        self._xml_suffix = b""
        self._epoch_serial = UNIX_EPOCH_SERIAL

    def open(self, staged_path: Path) -> None:
        # Not checked in validation, since an earlier task may delete the file.
        ensure_replaceable(self.target, self._range._replace(sheet=self._sheet_name))
        archive = ZipFile(staged_path, "w", ZIP_DEFLATED, compresslevel=1)
        self._exit_stack.enter_context(archive)
        with ZipFile(self._build_template()) as template:
            for part in template.namelist():
                if part != _SHEET_PART:
                    archive.writestr(part, template.read(part))
            xml = re.sub("<dimension [^>]*>", "", template.read(_SHEET_PART).decode())
        prefix, styled_cells, suffix = re.split("(?<=<sheetData>)|(?=</sheetData>)", xml)
        self._style_attributes = dict(
            zip(_STYLES, re.findall(r' s="\d+"', styled_cells), strict=True)
        )
        self._xml_suffix = suffix.encode()
        self._sheet_stream = self._exit_stack.enter_context(archive.open(_SHEET_PART, "w"))
        self._sheet_stream.write(prefix.encode())
        if self.settings.header:
            self._write_header(self._row_offset)

    def write(self, batch: pa.RecordBatch) -> None:
        if self._row_offset + self.row_count + len(batch) > MAX_ROWS:
            raise TaskError(f"{self.target}: a sheet can have at most {MAX_ROWS:,} rows")
        for start in range(0, len(batch), _SLICE_ROWS):
            self._raise_if_interrupted()
            rows = batch.slice(start, _SLICE_ROWS)
            cells = [
                self._format_cells(name, normalize_array(rows[name])) for name in self.schema.names
            ]
            markers = build_markers(rows, self._column_positions)
            self._write_rows(cells, self._row_offset + self.row_count + 1, markers)
            self.row_count += len(rows)

    def finish(self) -> None:
        self._sheet_stream.write(self._xml_suffix)
        self.close()

    def close(self) -> None:
        self._exit_stack.close()

    def _build_template(self) -> BytesIO:
        """Return a workbook with one empty cell in each of `_STYLES`, which gives their indices."""
        buffer = BytesIO()
        with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
            sheet = workbook.add_worksheet(self._sheet_name)
            for position, style in enumerate(_STYLES.values()):
                sheet.write_blank(0, position, None, workbook.add_format(style))
            for position, field in enumerate(self.schema, self._first_position):
                min_width = 20 if pa.types.is_timestamp(field.type) else 12
                sheet.set_column(position, position, min(60, max(min_width, len(field.name) + 2)))
        return buffer

    def _write_header(self, row_number: int) -> None:
        cells = [
            self._format_text_cells("the header", pa.array([name], pa.string()), "header")
            for name in self.schema.names
        ]
        self._write_rows(cells, row_number)

    def _write_rows(
        self, columns: list[pa.Array], first_row_number: int, markers: pa.Array | str = ""
    ) -> None:
        """Write `columns`, which are results of `_format_cells`. `markers` start each row."""
        if not columns:
            return
        row_numbers = pa.arange(first_row_number, first_row_number + len(columns[0])).cast(
            pa.string()
        )
        ordered_columns = sorted(
            zip(self._column_positions, columns, strict=True), key=itemgetter(0)
        )
        cells = [
            join_text(f'<c r="{xl_col_to_name(position)}', row_numbers, '"', xml).fill_null(
                to_string_scalar("")
            )
            for position, xml in ordered_columns
        ]
        rows = join_text('<row r="', row_numbers, '">', markers, *cells, "</row>")
        self._write_row_xml(get_data_bytes(rows))

    def _write_row_xml(self, xml: bytes) -> None:
        self._sheet_size += self._sheet_stream.write(xml)
        if self._sheet_size > MAX_UNPACKED_SIZE:
            limit = f"the limit of {MAX_UNPACKED_SIZE >> 30} GB, unpacked"
            raise TaskError(f"{self.target}: the sheet is larger than {limit}")

    def _format_cells(self, name: str, values: pa.Array) -> pa.Array:
        """Return each cell's XML after its `r` attribute. A value Excel would change is text."""
        column_type = values.type
        if column_type == pa.bool_():
            return join_text(' t="b"><v>', values.cast(pa.int8()).cast(pa.string()), "</v></c>")
        style = ""
        if pa.types.is_floating(column_type):
            numbers = format_values(values)
            self._reject_values(
                name, numbers, pc.invert(pc.is_finite(values)), "is not a number in Excel"
            )
            numbers = nullify_where(numbers, _is_subnormal(values))
        elif is_number_type(column_type):
            numbers = format_values(values)
            numbers = nullify_where(numbers, pc.invert(match_full(numbers, _EXACT_IN_EXCEL)))
            if pa.types.is_integer(column_type):
                style = self._style_attributes["integer"]
        elif style_name := _get_temporal_style(column_type):
            numbers = _format_serials(values, self._epoch_serial)
            style = self._style_attributes[style_name]
        else:
            return self._format_text_cells(name, format_values(values))
        cells = join_text(f"{style}><v>", numbers, "</v></c>")
        if cells.null_count == values.null_count:
            return cells
        return pc.coalesce(cells, self._format_text_cells(name, format_values(values)))

    def _format_text_cells(self, name: str, text: pa.Array, style_name: str = "text") -> pa.Array:
        if get_max_byte_length(text) > MAX_CELL_LENGTH:
            surrogate_pair_counts = pc.count_substring_regex(text, r"[^\x00-\x{ffff}]")
            utf16_lengths = pc.add(pc.utf8_length(text), surrogate_pair_counts)
            reason = f"is longer than the limit of {MAX_CELL_LENGTH:,} characters in a cell"
            self._reject_values(
                name, text, pc.greater(utf16_lengths, to_int_scalar(MAX_CELL_LENGTH)), reason
            )
        data = get_data_bytes(text)
        if b"_x" in data:  # Excel would decode a literal `_x0041_` as an escape
            text = pc.replace_substring_regex(text, "_(x[0-9A-Fa-f]{4})", r"_x005F_\1")
        for character, escape in _XML_ESCAPES.items():
            if character.encode() in data:
                text = pc.replace_substring(text, character, escape)
        prefix = f'{self._style_attributes[style_name]} t="inlineStr"><is><t xml:space="preserve">'
        return join_text(prefix, text, "</t></is></c>")


def _is_subnormal(values: pa.Array) -> pa.Array:
    """Return a mask of the floats that Excel would round to zero."""
    magnitudes = pc.abs(values.cast(pa.float64()))
    is_tiny = pc.less(magnitudes, pa.scalar(sys.float_info.min, pa.float64()))
    return pc.and_(is_tiny, pc.not_equal(magnitudes, to_int_scalar(0)))


def _get_temporal_style(column_type: pa.DataType) -> str | None:
    """Return None for a type that is not temporal, or has a time zone."""
    if has_nanoseconds(column_type):
        column_type = get_microsecond_type(column_type)
    if pa.types.is_date(column_type):
        return "date"
    if pa.types.is_timestamp(column_type) and not column_type.tz:
        return "datetime"
    if pa.types.is_time(column_type):
        return "time"
    return None


def _format_serials(values: pa.Array, epoch_serial: int) -> pa.Array:
    """Return Excel's serial numbers, or NULL for a value that is out of range or too precise."""
    if has_nanoseconds(values.type):
        microseconds, remainders = split_nanoseconds(values)
        serials = _format_serials(microseconds, epoch_serial)
        return nullify_where(serials, remainders.cast(pa.bool_()))
    min_serial = _FIRST_VALID_SERIAL
    end_serial = epoch_serial + _DAYS_TO_YEAR_10000
    if pa.types.is_time(values.type):
        epoch_serial = min_serial = 0
        end_serial = 1
        rounded = values.cast(pa.time32("ms"), safe=False)
        milliseconds = rounded.cast(pa.int32())
    else:
        rounded = milliseconds = values.cast(pa.timestamp("ms"), safe=False)
    is_too_precise = pc.not_equal(rounded.cast(values.type, safe=False), values)
    epoch = to_int_scalar(epoch_serial * _MILLISECONDS_PER_DAY)
    since_epoch = pc.add(milliseconds.cast(pa.int64()), epoch)
    day_length = pa.scalar(_MILLISECONDS_PER_DAY, pa.float64())
    serials = pc.divide(since_epoch.cast(pa.float64(), safe=False), day_length)
    is_out_of_range = pc.or_(
        pc.less(serials, to_int_scalar(min_serial)),
        pc.greater_equal(serials, to_int_scalar(end_serial)),
    )
    return nullify_where(serials.cast(pa.string()), pc.or_(is_too_precise, is_out_of_range))
