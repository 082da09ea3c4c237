"""Appending rows to a sheet of an .xlsx workbook, with the rest of the workbook unchanged."""

import os
import re
from pathlib import Path
from typing import IO
from xml.sax.saxutils import quoteattr
from zipfile import ZIP_DEFLATED, ZipFile

import pyarrow as pa

from packtrain.errors import format_unknown_name
from packtrain_flow.conversion.to_text import normalize_array
from packtrain_flow.files.column_binding import normalize_name
from packtrain_flow.files.excel.archive import (
    list_sheet_parts,
    uses_1904_epoch,
    validate_unpacked_size,
)
from packtrain_flow.files.excel.sheet import Sheet
from packtrain_flow.files.excel.sheet_rows import SheetRow, split_rows
from packtrain_flow.files.excel.workbook import translate_workbook_errors
from packtrain_flow.files.excel.writer import UNIX_EPOCH_SERIAL, ExcelWriter
from packtrain_flow.files.settings import WriteFile
from packtrain_flow.files.sheet_ranges import build_driver_names

_NUMBER_FORMAT_IDS = frozendict(header=49, text=49, integer=1, date=14, datetime=22, time=21)
"""The ID of Excel's built-in number format for each style."""
_SERIAL_OF_1904 = 1462
_STYLE_XML = '<xf numFmtId="{}" fontId="0" fillId="0" borderId="0" applyNumberFormat="1"/>'
_SCHEMAS = "http://schemas.openxmlformats.org"
_RELATIONSHIPS = f"{_SCHEMAS}/officeDocument/2006/relationships"
_EMPTY_SHEET = f'<worksheet xmlns="{_SCHEMAS}/spreadsheetml/2006/main"><sheetData/></worksheet>'
_SHEET_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.worksheet+xml"


class ExcelAppender(ExcelWriter):
    """Stages its rows as an Arrow stream, which `append_to_workbook` merges at the commit."""

    merge_function = "packtrain_flow:append_to_workbook"  # journals store this name

    def __init__(self, target: Path, schema: pa.Schema, settings: WriteFile) -> None:
        super().__init__(target, schema, settings)
        self._style_attributes = dict.fromkeys(_NUMBER_FORMAT_IDS, "")

    def open(self, staged_path: Path) -> None:
        settings = self.settings.model_dump_json(include={"sheet", "range", "header"})
        metadata = {"target": os.fsencode(self.target), "settings": settings}
        output = self._exit_stack.enter_context(staged_path.open("wb"))
        ipc_writer = pa.ipc.new_stream(output, self.schema.with_metadata(metadata))
        self._ipc_writer = self._exit_stack.enter_context(ipc_writer)

    def write(self, batch: pa.RecordBatch) -> None:
        for name in self.schema.names:
            self._format_cells(name, normalize_array(batch[name]))  # rejects invalid values early
        self._ipc_writer.write_batch(batch)
        self.row_count += len(batch)

    def finish(self) -> None:
        self.close()


def append_to_workbook(base: Path | None, part: Path, output: Path) -> None:
    """Write the workbook `base`, or a new one, to `output`, with the rows staged in `part`."""
    with part.open("rb") as stream, pa.ipc.open_stream(stream) as batches:
        metadata = batches.schema.metadata
        target = Path(os.fsdecode(metadata[b"target"]))
        settings = WriteFile.model_validate_json(metadata[b"settings"])
        _WorkbookMerger(target, batches, settings).merge(base, output)


class _WorkbookMerger(ExcelWriter):
    """Copies a workbook part by part, and inserts `batches` into the XML of one sheet."""

    def __init__(self, target: Path, batches: pa.RecordBatchReader, settings: WriteFile) -> None:
        super().__init__(target, batches.schema, settings)
        self._batches = batches
        self._modified_parts: dict[str, str] = {}
        self._rows_below: dict[int, SheetRow] = {}
        """The existing rows below the table that have yet to be copied, by number."""

    def merge(self, base: Path | None, output: Path) -> None:
        workbook = base or self._build_template()
        with (
            translate_workbook_errors(self.target),
            ZipFile(workbook) as source,
            ZipFile(output, "w", ZIP_DEFLATED, compresslevel=1) as destination,
        ):
            if base:
                validate_unpacked_size(base, source)
            self._copy_with_rows(base, source, destination)

    def _copy_with_rows(self, base: Path | None, source: ZipFile, destination: ZipFile) -> None:
        sheet_parts = list_sheet_parts(source)
        requested = normalize_name(self._sheet_name)
        name = next((name for name in sheet_parts if requested in ("", normalize_name(name))), None)
        last_row = 0
        if name:
            sheet_part = sheet_parts[name]
            xml = source.read(sheet_part).decode()
            if base:
                sheet = Sheet(base, name, sheet_part, self._range._replace(bottom=None))
                last_row = self._adopt_layout(sheet)
            else:  # the template's cells only define styles
                xml = re.sub("<row .*</row>", "", xml)
        else:
            sheet_part = self._add_sheet(source)
            xml = _EMPTY_SHEET
        self._add_styles(source)
        if uses_1904_epoch(source):
            self._epoch_serial = UNIX_EPOCH_SERIAL - _SERIAL_OF_1904
        for part in source.namelist():
            if part != sheet_part:
                destination.writestr(part, self._modified_parts.get(part) or source.read(part))
        with destination.open(sheet_part, "w") as stream:
            self._write_sheet(stream, xml, last_row)

    def _adopt_layout(self, sheet: Sheet) -> int:
        """Adopt the column order of the table in `sheet`. Return its last row number, or 0."""
        sheet.load()
        table = sheet.format_non_blank_rows()
        if not len(table.lines):
            return max(sheet.marked_rows, default=0)
        if self.settings.header:
            header = [field[0].as_py() for field in table.fields[self._first_position :]]
            names = build_driver_names(header, self.schema.names)
            positions = {
                normalize_name(name): position
                for position, name in enumerate(names, self._first_position)
            }
            for name in self.schema.names:
                if normalize_name(name) not in positions:
                    raise self._build_append_error(format_unknown_name("column", name, names))
            self._column_positions = [positions[normalize_name(name)] for name in self.schema.names]
        return max([int(table.lines[-1].as_py()), *sheet.marked_rows])

    def _write_sheet(self, stream: IO[bytes], xml: str, last_row: int) -> None:
        """Write the sheet `xml` to `stream`, with the batches inserted below `last_row`."""
        xml = re.sub(r"<dimension [^>]*/>", "", xml, count=1)
        xml = re.sub(r"<sheetData\s*/>", "<sheetData></sheetData>", xml, count=1)
        prefix, suffix = self._split_before(xml, "</sheetData>")
        needs_header = self.settings.header and not last_row
        last_row = last_row or self._range.top
        prefix, self._rows_below = split_rows(prefix, last_row)
        self._sheet_stream = stream
        stream.write(prefix.encode())
        if needs_header:
            last_row += 1
            self._write_header(last_row)
        self._row_offset = last_row
        for batch in self._batches:
            self.write(batch)
        for row in self._rows_below.values():
            # Without a range the sheet is the table, whose padding of empty rows is removed.
            if self._range.right is not None or row.has_content():
                stream.write(row.format_xml().encode())
        stream.write(suffix.encode())

    def _write_row_xml(self, xml: bytes) -> None:
        """Merge each row of `xml` into any existing one, which has formatting or other cells."""
        if self._rows_below:
            _, new_rows = split_rows(xml.decode(), 0)
            xml = "".join(self._merge_row(row).format_xml() for row in new_rows.values()).encode()
        super()._write_row_xml(xml)

    def _merge_row(self, new_row: SheetRow) -> SheetRow:
        existing_row = self._rows_below.pop(new_row.number, None)
        if not existing_row:
            return new_row
        if cell := existing_row.find_formula(self._column_positions):
            raise self._build_append_error(f"a new row would overwrite the formula in cell {cell}")
        return existing_row.merge_cells(new_row)

    def _split_before(self, xml: str, tag: str) -> tuple[str, str]:
        offset = xml.rfind(tag)
        if offset < 0:
            raise self._build_append_error("open it in a spreadsheet and save it")
        return xml[:offset], xml[offset:]

    def _insert_element(self, source: ZipFile, part: str, closing_tag: str, element: str) -> None:
        prefix, suffix = self._split_before(source.read(part).decode(), closing_tag)
        self._modified_parts[part] = prefix + element + suffix

    def _add_sheet(self, source: ZipFile) -> str:
        """Register a new sheet in the workbook's index parts, and return the name of its part."""
        workbook_xml = source.read("xl/workbook.xml").decode()
        sheet_id = max(map(int, re.findall(r'sheetId="(\d+)"', workbook_xml)), default=0) + 1
        while f"xl/worksheets/sheet{sheet_id}.xml" in source.namelist():
            sheet_id += 1
        path = f"worksheets/sheet{sheet_id}.xml"
        relationship_id = f"added{sheet_id}"
        name = quoteattr(self._sheet_name or "")
        element = (
            f'<sheet xmlns:r="{_RELATIONSHIPS}" name={name} sheetId="{sheet_id}" '
            f'r:id="{relationship_id}"/>'
        )
        self._insert_element(source, "xl/workbook.xml", "</sheets>", element)
        element = (
            f'<Relationship Id="{relationship_id}" Type="{_RELATIONSHIPS}/worksheet" '
            f'Target="{path}"/>'
        )
        self._insert_element(source, "xl/_rels/workbook.xml.rels", "</Relationships>", element)
        element = f'<Override PartName="/xl/{path}" ContentType="{_SHEET_CONTENT_TYPE}"/>'
        self._insert_element(source, "[Content_Types].xml", "</Types>", element)
        return f"xl/{path}"

    def _add_styles(self, source: ZipFile) -> None:
        """Add the cell styles that the workbook lacks, and record the index of each."""
        prefix, suffix = self._split_before(source.read("xl/styles.xml").decode(), "</cellXfs>")
        prefix, styles = self._split_before(prefix, "<cellXfs")
        styles = styles.partition(">")[2]
        for style_name, format_id in _NUMBER_FORMAT_IDS.items():
            style = _STYLE_XML.format(format_id)
            if style not in styles:
                styles += style
            style_index = styles.partition(style)[0].count("<xf")
            self._style_attributes[style_name] = f' s="{style_index}"'
        style_count = styles.count("<xf")
        self._modified_parts["xl/styles.xml"] = (
            f'{prefix}<cellXfs count="{style_count}">{styles}{suffix}'
        )
