"""Decoding a text file into UTF-8 segments that end at line boundaries.

The encoding is never detected: the standard library's incremental decoder applies the configured
one. The result is UTF-8 bytes, which Arrow parses without a copy.
"""

import codecs
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO

from packtrain.errors import TaskError
from packtrain_flow.conversion.array_builders import count_substring
from packtrain_flow.files.settings import ReadFile

MAX_RECORD_SIZE = 16 << 20
BLOCK_SIZE = 2 << 20
FIRST_BLOCK_SIZE = 64 << 10
ANY_LINE_END = r"\r\n|\n|\r"

_LINE_FEED_END = r"\r{0,2}\n"
"""LF, CRLF, or the CRCRLF of a program that translates its line ends twice."""
_LINE_END_SAMPLE_SIZE = 64 << 10
_MAX_LOOKAHEAD_SIZE = 16 << 10
_MAX_SEGMENT_LINES = 50_000
_MAX_SEGMENT_FIELDS = 2_000_000
_DOS_END_OF_FILE = b"\x1a"
_SURROGATE_OFFSET = 0xDC00


def is_windows_code_page(encoding: str) -> bool:
    """Return True if Windows maps each undefined byte of `encoding` to the equal code point."""
    return bool(re.fullmatch("cp125[0-8]|cp874", encoding))


def escape_undefined_bytes(text: str) -> str:
    """Map the C1 controls in `text` to the surrogates that `surrogateescape` encodes as bytes."""
    return re.sub("[\x80-\x9f]", lambda match: chr(ord(match[0]) + _SURROGATE_OFFSET), text)


def _unescape_undefined_bytes(text: str) -> str:
    return re.sub("[\udc80-\udcff]", lambda match: chr(ord(match[0]) - _SURROGATE_OFFSET), text)


def count_line_ends(data: bytes) -> int:
    """Return the number of LF, CRLF and CR line ends in `data`."""
    count = count_substring(data, b"\n")
    if b"\r" in data:
        count += count_substring(data, b"\r") - count_substring(data, b"\r\n")
    return count


def build_record_size_error(path: Path, line: int, message_suffix: str = "") -> TaskError:
    """Return the error for a record, starting on `line` of `path`, that exceeds the size limit."""
    limit = f"the limit of {MAX_RECORD_SIZE >> 20} MB"
    return TaskError(f"{path}, line {line}: the record is longer than {limit}{message_suffix}")


class TextFile:
    """The text of the file at `path`, in `encoding`.

    `line_end` is None for any of LF, CRLF and CR, or empty if a segment may end anywhere. With
    `lenient`, an undecodable byte is passed through in a Windows code page, and otherwise replaced.
    With `is_cr_data`, a CR that no LF follows does not end a line.
    """

    def __init__(
        self,
        path: Path,
        encoding: str,
        line_end: str | None = None,
        lenient: bool | None = None,
        *,
        is_cr_data: bool = False,
    ) -> None:
        self.path = path
        self.encoding = encoding
        self.line_end = None if line_end is None else line_end.encode()
        self.is_cr_data = is_cr_data
        self.line_end_pattern = re.escape(line_end) if line_end else ANY_LINE_END
        self._terminator = self.line_end
        """The bytes that every line ends with, or None if that is either LF or CR."""
        if is_cr_data:
            self.line_end_pattern = _LINE_FEED_END
            self._terminator = b"\n"
        if not lenient:
            self._error_handler = "strict"
        elif is_windows_code_page(encoding):
            self._error_handler = "surrogateescape"
        else:
            self._error_handler = "replace"

    def count_lines(self, data: bytes) -> int:
        """Return the number of this file's line ends in `data`."""
        if self._terminator:
            return count_substring(data, self._terminator)
        return count_line_ends(data)

    def read_segments(self, skip_lines: int = 0, field_count: int = 1) -> Generator[bytes]:
        """Yield the text after `skip_lines` lines, with a line end added to the last if missing.

        A segment has few enough lines to be split into `field_count` columns in bounded memory.
        """
        line_end = re.compile(self.line_end_pattern.encode())
        max_lines = min(_MAX_SEGMENT_LINES, _MAX_SEGMENT_FIELDS // (field_count or 1))
        for segment in self._read_complete_lines():
            start = 0
            while skip_lines and (match := line_end.search(segment, start)):
                skip_lines -= 1
                start = match.end()
            if start < len(segment):
                yield from self._split_segment(segment[start:], max_lines)

    def _split_segment(self, segment: bytes, max_lines: int) -> Iterator[bytes]:
        if self._terminator is None:
            line_ends = [line_end for line_end in (b"\n", b"\r") if line_end in segment]
        else:
            line_ends = [self._terminator]
        line_counts = (count_substring(segment, line_end) for line_end in line_ends)
        if self.line_end == b"" or all(count <= max_lines for count in line_counts):
            yield segment
            return
        first_half = segment[: len(segment) // 2]
        middle = self._find_last_line_end(first_half) or self._find_first_line_end(segment)
        yield from self._split_segment(segment[:middle], max_lines)
        yield from self._split_segment(segment[middle:], max_lines)

    def _find_first_line_end(self, data: bytes) -> int:
        return next(re.finditer(self.line_end_pattern.encode(), data)).end()

    def _find_last_line_end(self, data: bytes) -> int:
        """Return the offset after the last line end in `data`, or 0."""
        if self._terminator is None:
            after_line_feed = data.rfind(b"\n") + 1
            # A final CR may be the first half of a CRLF.
            return max(after_line_feed, data.rfind(b"\r", after_line_feed, -1) + 1)
        offset = data.rfind(self._terminator)
        if offset < 0:
            return 0
        return offset + len(self._terminator)

    def _read_complete_lines(self) -> Generator[bytes]:
        partial_line = b""
        offset = 0
        for data in self._decode_blocks():
            nul_index = data.find(b"\0")
            if nul_index >= 0:
                line = self._get_line_number(offset + len(partial_line) + nul_index)
                hint = "if the file is UTF-16, set 'encoding: utf-16'"
                raise TaskError(f"{self.path}, line {line}: text cannot contain a NUL byte; {hint}")
            data = partial_line + data
            if not offset:
                data = data.removeprefix(codecs.BOM_UTF8)
            end = self._find_last_line_end(data)
            if len(data) > MAX_RECORD_SIZE and (
                not end or self._find_first_line_end(data) > MAX_RECORD_SIZE
            ):
                raise build_record_size_error(self.path, self._get_line_number(offset))
            if end:
                yield data[:end]
            partial_line = data[end:]
            offset += end
        if last_line := partial_line.removesuffix(_DOS_END_OF_FILE):
            yield last_line + (b"\n" if self.line_end is None else self.line_end)

    def _decode_blocks(self) -> Generator[bytes]:
        """Yield the file as UTF-8. A file that is already UTF-8 is validated but not re-encoded."""
        decoder = codecs.getincrementaldecoder(self.encoding)(self._error_handler)
        is_utf8 = self.encoding == "utf-8"
        with self.path.open("rb") as file:
            block_size = FIRST_BLOCK_SIZE
            while True:
                block = _read_block(file, block_size)
                block_size = BLOCK_SIZE
                if is_utf8 and block and block.isascii() and not decoder.getstate()[0]:
                    yield block
                    continue
                try:
                    text = decoder.decode(block, final=not block)
                except UnicodeError as error:
                    # The decoder's input may start with bytes that it buffered from the last block.
                    undecoded_size = len(getattr(error, "object", block)) - getattr(
                        error, "start", 0
                    )
                    raise self._build_decode_error(max(0, file.tell() - undecoded_size)) from None
                if not block and not text:
                    return
                if self._error_handler != "strict" and not text.isascii():
                    yield _unescape_undefined_bytes(text).encode()
                elif self._error_handler == "strict" and is_utf8 and self.line_end != b"":
                    yield block
                else:
                    yield text.encode()

    def _build_decode_error(self, file_offset: int) -> TaskError:
        line = self._get_line_number(file_offset, is_file_offset=True)
        hint = "set 'encoding' to that of the file, such as cp1252 or utf-16"
        return TaskError(f"{self.path}, line {line}: this is not {self.encoding} text; {hint}")

    def _get_line_number(self, offset: int, *, is_file_offset: bool = False) -> int:
        """Reread the file to find the line at `offset`, in its UTF-8 text or in the file itself."""
        decoder = codecs.getincrementaldecoder(self.encoding)("replace")
        line = 1
        previous_byte = b""  # a CRLF may span two blocks
        with self.path.open("rb") as file:
            while offset > 0:
                block = file.read(min(offset, BLOCK_SIZE) if is_file_offset else BLOCK_SIZE)
                if not block:
                    break
                data = decoder.decode(block).encode()
                if is_file_offset:
                    offset -= len(block)
                else:
                    data = data[:offset]
                    offset -= len(data)
                line += self.count_lines(previous_byte + data) - self.count_lines(previous_byte)
                previous_byte = data[-1:]
        return line


def open_table_text(
    path: Path, settings: ReadFile, line_end: str | None, quote: str = ""
) -> TextFile:
    """Return the text of the table at `path`, whose rows end with `line_end` unless that is None.

    If the first line end outside `quote` characters is LF or CRLF, a bare CR is part of a value.
    """
    is_cr_data = False
    if line_end is None and not settings.lenient:
        with path.open("rb") as file:
            # Errors are reported, with their line, by the read that follows.
            sample = file.read(_LINE_END_SAMPLE_SIZE).decode(settings.encoding, "ignore")
        if quote:
            sample = re.sub(
                f"{re.escape(quote)}.*?{re.escape(quote)}", "_", sample, flags=re.DOTALL
            )
        first_end = re.search(rf"\n\r(?![\r\n])|({_LINE_FEED_END})|\r", sample)
        is_cr_data = bool(first_end and first_end[1])
    return TextFile(path, settings.encoding, line_end, settings.lenient, is_cr_data=is_cr_data)


def _read_block(file: BinaryIO, min_size: int) -> bytes:
    """Read `min_size` bytes, and up to a nearby line feed: complete lines are not copied later."""
    start = file.tell()
    file.seek(start + min_size)
    lookahead = file.readline(min(min_size, _MAX_LOOKAHEAD_SIZE))
    file.seek(start)
    return file.read(min_size + len(lookahead))
