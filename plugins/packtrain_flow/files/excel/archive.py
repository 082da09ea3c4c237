"""Validating, reading and copying the ZIP archive of an .xlsx workbook.

A *part* is a member of the archive, such as the XML of one sheet.
"""

import re
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile

from packtrain.errors import TaskError

MAX_UNPACKED_SIZE = 1 << 30
_MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_SIZE = 32 << 20
_CHUNK_SIZE = 4 << 20
_OVERLAP_SIZE = 16 << 10
_MIN_SAMPLE_SIZE = 256 << 10
_SHARED_STRINGS = "xl/sharedStrings.xml"
_SHARED_STRING_INDEX = re.compile(
    rb"""["']s["'](?:[^<]++|<(?!/(?:\w+:)?c>))*?<(?:\w+:)?v\b[^<>]*>[\s+]*0*(\d{1,10})"""
)
_SHARED_PART = re.compile(r"(xl/)?(_rels/)?[^/]*\.(xml|rels)")


def validate_unpacked_size(path: Path, archive: ZipFile) -> None:
    """Raise if `archive`, opened from `path`, exceeds the limit on size or compression ratio."""
    unpacked_size = sum(member.file_size for member in archive.infolist())
    ratio_limit = max(_RATIO_EXEMPT_SIZE, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    if unpacked_size > min(MAX_UNPACKED_SIZE, ratio_limit):
        limit = f"{MAX_UNPACKED_SIZE >> 30} GB, or {_MAX_COMPRESSION_RATIO} times the file's size"
        raise TaskError(f"{path} unpacks to {unpacked_size >> 20:,} MB; the limit is {limit}")


def list_sheet_parts(archive: ZipFile) -> dict[str, str]:
    """Map the name of each sheet in `archive` to its part. Hidden sheets come last."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    parts = {}
    for sheet in sorted(sheets, key=lambda sheet: sheet.get("state", "visible") != "visible"):
        for attribute, value in sheet.items():
            if attribute.endswith("}id"):
                parts[sheet.get("name", "")] = str(PurePosixPath("/xl", targets[value]))[1:]
    return parts


def uses_1904_epoch(archive: ZipFile) -> bool:
    """Return True if the dates in `archive` count from 1904, as in Excel for older Macs."""
    properties = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}workbookPr")
    return any(element.get("date1904") in ("1", "true") for element in properties)


def read_first_rows(archive: ZipFile, part: str, row_count: int) -> bytes:
    """Return the XML of the sheet `part`, truncated after `row_count` rows and one more."""
    return _read_first_elements(archive, part, b"row", row_count + 1, (b"sheetData", b"worksheet"))


def _read_first_elements(
    archive: ZipFile, part: str, tag: bytes, count: int, ancestor_tags: Sequence[bytes]
) -> bytes:
    """Return `part` up to the end of its `count`-th element `tag`, with `ancestor_tags` closed."""
    end_tag = re.compile(rb"</(\w+:|)%s>" % tag)
    with archive.open(part) as stream:
        xml = b""
        while data := stream.read(max(len(xml), _MIN_SAMPLE_SIZE)):
            xml += data
            if end := next(islice(end_tag.finditer(xml), count - 1, None), None):
                closing_tags = (b"</%s%s>" % (end[1], ancestor) for ancestor in ancestor_tags)
                return xml[: end.end()] + b"".join(closing_tags)
    return xml


def _read_used_strings(archive: ZipFile, sheet_xml: bytes) -> bytes:
    """Return the shared strings up to the last one to which `sheet_xml` refers."""
    last_index = max(map(int, _SHARED_STRING_INDEX.findall(sheet_xml)), default=0)
    return _read_first_elements(archive, _SHARED_STRINGS, b"si", last_index + 1, (b"sst",))


def read_overlapping_chunks(archive: ZipFile, part: str) -> Iterator[bytes]:
    """Yield the XML of `part`. A cell on a chunk boundary is complete in the next chunk."""
    with archive.open(part) as stream:
        xml = b""
        while data := stream.read(_CHUNK_SIZE):
            xml = xml[-_OVERLAP_SIZE:] + data
            yield xml


def copy_with_one_sheet(
    archive: ZipFile, part: str, xml: bytes, *, omit_styles: bool = False
) -> bytes:
    """Return a copy of `archive` whose only sheet is `part`, with the content `xml`.

    With `omit_styles` no cell has a date format, so each date is read as its serial number.
    """
    omitted_parts = {part, "xl/styles.xml"} if omit_styles else {part}
    buffer = BytesIO()
    with ZipFile(buffer, "w") as copy:
        copy.writestr(part, xml)
        for name in set(archive.namelist()) - omitted_parts:
            if name == _SHARED_STRINGS and len(xml) < archive.getinfo(name).file_size:
                copy.writestr(name, _read_used_strings(archive, xml))
            elif _SHARED_PART.fullmatch(name):
                copy.writestr(name, archive.read(name))
    return buffer.getvalue()
