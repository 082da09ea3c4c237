"""Reading fixed-width and ragged-right text."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import TaskError
from packtrain_flow.conversion.array_builders import (
    FALSE,
    NULL_TEXT,
    find_first_true,
    get_data_bytes,
    nullify_where,
    quote_value,
)
from packtrain_flow.files.byte_widths import (
    decode_values,
    encode_values,
    is_aligned_by_bytes,
    is_multibyte,
)
from packtrain_flow.files.column_binding import bind_by_position, get_header_names, normalize_name
from packtrain_flow.files.header_detection import SAMPLE_ROWS
from packtrain_flow.files.settings import ReadFile
from packtrain_flow.files.text_block import TextBlock
from packtrain_flow.files.text_file import MAX_RECORD_SIZE, open_table_text
from packtrain_flow.files.text_reader import TextReader
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar

_UNDERLINE = re.compile(r"[ +|]*[-=]{2}[-= +|]*")
_UNLIMITED_WIDTH = 2 * MAX_RECORD_SIZE
_SPLIT_CHARACTER_ERROR = "a column ends within a character; check each 'width' and 'width_unit'"


class FixedWidthReader(TextReader):
    """Widths are in `width_unit`. A last column with no width takes the rest of the line."""

    def __init__(self, path: Path, settings: ReadFile) -> None:
        widths = [column.width for column in settings.columns.values()]
        required_widths = widths if settings.line_end == "" else widths[:-1]
        if not widths or None in required_widths:
            raise TaskError(f"{path}: fixed-width text needs 'columns', each with its 'width'")
        super().__init__(path, settings, bind_by_position(path, 0, settings))
        self.trims_text = settings.trim is not False
        self._is_ragged = widths[-1] is None
        self._boundaries = [0, *accumulate(width or _UNLIMITED_WIDTH for width in widths)]
        self._record_width = self._boundaries[-1]
        self._file = open_table_text(path, settings, settings.line_end)
        self._unit = settings.width_unit or "characters"
        self._byte_encoding = settings.encoding if self._unit == "bytes" else None
        self._page_lines: list[str] = []
        """The header and any underline, which a report repeats on each page."""
        self._skip_lines = settings.skip_rows or 0
        with closing(self._read_records()) as batches:
            self.is_empty = not any(_has_text(records) for records, _ in batches)
        if settings.header:
            self._skip_lines = self._find_header_end()
        self.title_row_count = max(0, self._skip_lines - settings.header)

    def find_null_records(self, block: TextBlock, blank_lines: pa.Array) -> pa.Array:
        """A blank line of the full record width is a record, unless the title is padded too."""
        if not block.get_raw_lines or (self.title_row_count and self._is_title_padded):
            return blank_lines[:0]
        lengths = pc.utf8_length(block.get_raw_lines(blank_lines))
        return blank_lines.filter(pc.equal(lengths, to_int_scalar(self._record_width)))

    @cached_property
    def _is_title_padded(self) -> bool:
        """True if the first line has the record width, as all lines of a printed report do."""
        if self._file.line_end == b"":
            return True
        with closing(self._file.read_segments()) as segments:
            first_line = next(self._split_by_line_end(segments))[0].as_py()
        return len(first_line) >= self._record_width

    def read_blocks(self) -> Generator[TextBlock]:
        with closing(self._read_records()) as batches:
            for records, lines in batches:
                block = self._drop_page_lines(self._split_fields(records, lines), records)
                yield block._replace(get_raw_lines=partial(_select_records, records, lines))

    def _drop_page_lines(self, block: TextBlock, records: pa.Array) -> TextBlock:
        """Drop the `records` that repeat the header or its underline, which may be short lines."""
        if not self._page_lines or self.settings.repeated_header == "keep":
            return block
        if len(self.columns) == 1:
            return block
        matches = (pc.equal(records, to_string_scalar(text)) for text in self._page_lines)
        is_dropped = reduce(pc.or_, matches)
        if not is_dropped.true_count:
            return block
        return block.drop_rows(is_dropped)._replace(omitted_line_count=is_dropped.true_count)

    def _find_header_end(self) -> int:
        """Return the number of lines above the data, including any underline of the header."""
        with closing(self._read_records()) as batches:
            records, lines = next(batches, (pa.nulls(0), pa.nulls(0)))
        sample = zip(
            lines[:SAMPLE_ROWS].to_pylist(), records[:SAMPLE_ROWS].to_pylist(), strict=True
        )
        rows: list[tuple[int, str]] = [(line, text) for line, text in sample if text.strip()]
        if not rows:
            return self._skip_lines
        for (line, text), (next_line, next_text) in pairwise([*rows, (0, "")]):
            if self.settings.by_position or self._is_header(text):
                self.header_fields = self._split_line(text)
                self._page_lines = [text]
                if not _UNDERLINE.fullmatch(next_text):
                    return line
                self._page_lines.append(next_text)
                return next_line
        line, text = rows[0]
        reason = f"{quote_value(text)} does not have the declared names at the declared widths"
        hint = "set 'header: false' if there is no header, or 'by_position: true' to ignore it"
        raise TaskError(f"{self.path}, line {line}: {reason}; {hint}")

    def _is_header(self, text: str) -> bool:
        names = get_header_names(self.settings).values()
        widths = (end - start for start, end in pairwise(self._boundaries))
        return all(
            normalize_name(field) == normalize_name(name[:width])
            for name, field, width in zip(names, self._split_line(text), widths, strict=True)
        )

    def _split_line(self, text: str) -> list[str | None]:
        records = _Records(pa.array([text], pa.string()), self._byte_encoding)
        return [records.slice_field(*span)[0].as_py() for span in pairwise(self._boundaries)]

    def _read_records(self) -> Generator[tuple[pa.Array, pa.Array]]:
        """Yield batches of records, each with their line numbers."""
        line = 1
        skip_lines = self._skip_lines
        if self._file.line_end != b"":
            split = self._split_by_line_end
        elif self._byte_encoding:
            split = self._split_by_byte_length
        else:
            split = self._split_by_length
        with closing(self._file.read_segments(field_count=len(self.columns))) as segments:
            for records in split(segments):
                lines = pa.arange(line, line + len(records))
                if skip_lines < len(records):
                    yield records[skip_lines:], lines[skip_lines:]
                line += len(records)
                skip_lines = max(0, skip_lines - len(records))

    def _split_by_line_end(self, segments: Iterator[bytes]) -> Iterator[pa.Array]:
        for segment in segments:
            if self._file.is_cr_data and b"\r" in segment:
                segment = segment.replace(b"\r\n", b"\n").replace(b"\r\n", b"\n")  # CRCRLF too
            elif self._file.line_end is None and b"\r" in segment:
                segment = segment.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            text = pa.array([segment], pa.string())
            yield pc.split_pattern(text, self._file.line_end or b"\n").values[:-1]

    def _split_by_length(self, segments: Iterator[bytes]) -> Iterator[pa.Array]:
        width = self._record_width
        remainder = ""
        for segment in segments:
            text = remainder + segment.decode()
            end = len(text) - len(text) % width
            remainder = text[end:]
            yield pa.array(
                [text[start : start + width] for start in range(0, end, width)], pa.string()
            )
        yield pa.array([remainder] if remainder.strip() else [], pa.string())

    def _split_by_byte_length(self, segments: Iterator[bytes]) -> Iterator[pa.Array]:
        width = self._record_width
        encoding = self.settings.encoding.removesuffix("-sig")
        remainder = b""
        record_count = 0
        for segment in segments:
            data = remainder + segment.decode().encode(encoding, "replace")
            end = len(data) - len(data) % width
            remainder = data[end:]
            slices = [data[start : start + width] for start in range(0, end, width)]
            records = decode_values(pa.array(slices, pa.binary()), encoding)
            if (index := find_first_true(records.is_null())) is not None:
                line = record_count + index + 1
                raise TaskError(f"{self.path}, line {line}: {_SPLIT_CHARACTER_ERROR}")
            record_count += len(records)
            yield records
        yield pa.array([remainder.decode(encoding)] if remainder.strip() else [], pa.string())

    def _split_fields(self, text: pa.Array, lines: pa.Array) -> TextBlock:
        records = _Records(text, self._byte_encoding)
        width = self._record_width
        boundaries = self._boundaries
        if self.settings.long_rows == "merge":
            boundaries = [*boundaries[:-1], width + _UNLIMITED_WIDTH]
        fields = [records.slice_field(start, end) for start, end in pairwise(boundaries)]
        masks_by_error = {}
        if records.split_character_masks:
            masks_by_error[_SPLIT_CHARACTER_ERROR] = reduce(pc.or_, records.split_character_masks)
        has_other_length = pc.not_equal(records.lengths, to_int_scalar(width))
        if has_other_length.true_count:
            masks_by_error |= self._find_length_errors(records, has_other_length)
        if not any(mask.true_count for mask in masks_by_error.values()):
            return TextBlock(fields, lines)

        if self.settings.long_rows == "error" and not self._is_ragged:
            is_long = self._get_long_mask(records)
            with_excess = records.slice_field(boundaries[-2], 2 * _UNLIMITED_WIDTH)
            fields[-1] = pc.if_else(is_long, with_excess, fields[-1])
        has_text = pc.match_substring_regex(text, r"\S")
        row_errors = [
            pc.if_else(pc.and_(mask, has_text), to_string_scalar(reason), NULL_TEXT)
            for reason, mask in masks_by_error.items()
            if mask.true_count
        ]
        return TextBlock(fields, lines, pc.coalesce(*row_errors))

    def _find_length_errors(
        self, records: _Records, has_other_length: pa.Array
    ) -> dict[str, pa.Array]:
        """Return a mask of `records` for each error message, with the most specific one first."""
        settings = self.settings
        masks_by_error = {}
        if not settings.lenient:
            reason = "the line has a tab, so its columns cannot be counted"
            masks_by_error[reason] = pc.and_(
                has_other_length, pc.match_substring(records.text, "\t")
            )
        if not (settings.lenient or settings.width_unit or records.is_ascii):
            reason = "the widths seem to count bytes; set 'width_unit' to bytes, or to characters"
            masks_by_error[reason] = self._get_byte_counted_mask(records.text)
        if settings.short_rows == "error":
            min_length = self._boundaries[-2] if self._is_ragged else self._record_width
            reason = (
                f"the line is too short for the {min_length} {self._unit} declared; set "
                "'short_rows: pad' if it omits trailing spaces, or 'skip_footer' for a footer"
            )
            masks_by_error[reason] = pc.less(records.lengths, to_int_scalar(min_length))
        if settings.long_rows == "error" and not self._is_ragged:
            width = self._record_width
            reason = f"the line is longer than the {width} {self._unit} declared; see 'long_rows'"
            masks_by_error[reason] = self._get_long_mask(records)
        return masks_by_error

    def _get_long_mask(self, records: _Records) -> pa.Array:
        """Return which `records` have more than spaces after the last column."""
        excess = records.slice_field(self._record_width, self._record_width + _UNLIMITED_WIDTH)
        return pc.invert(pc.utf8_is_space(excess)).fill_null(FALSE)

    def _get_byte_counted_mask(self, text: pa.Array) -> pa.Array:
        """Return which lines of `text` fit the widths in bytes, and not in characters."""
        encoded = encode_values(text, self.settings.encoding)
        is_candidate = is_multibyte(text, encoded)
        if not self._is_ragged:
            has_width = pc.equal(pc.binary_length(encoded), to_int_scalar(self._record_width))
            return pc.and_(is_candidate, has_width)
        candidates = zip(
            text.filter(is_candidate).to_pylist(),
            encoded.filter(is_candidate).to_pylist(),
            strict=True,
        )
        is_aligned = [is_aligned_by_bytes(*pair, self._boundaries[:-1]) for pair in candidates]
        return pc.replace_with_mask(is_candidate, is_candidate, pa.array(is_aligned, pa.bool_()))


class _Records:
    """The lines `text`, measured and sliced in characters, or in the bytes of `byte_encoding`."""

    def __init__(self, text: pa.Array, byte_encoding: str | None) -> None:
        self.text = text
        self.is_ascii = get_data_bytes(text).isascii()
        self.lengths = pc.binary_length(text) if self.is_ascii else pc.utf8_length(text)
        self.split_character_masks: list[pa.Array] = []
        """For each `slice_field` that cut through a character, the lines in which it did."""
        self._encoding = byte_encoding or ""
        self._encoded: pa.Array | None = None
        if byte_encoding and not self.is_ascii:
            encoded = encode_values(text, byte_encoding)
            if is_multibyte(text, encoded).true_count:
                self._encoded = encoded
                self.lengths = pc.binary_length(encoded)

    def slice_field(self, start: int, end: int) -> pa.Array:
        """Return each line from `start` to `end`, or NULL where that is empty."""
        if self._encoded is not None:
            field = decode_values(pc.binary_slice(self._encoded, start, end), self._encoding)
            if field.null_count:
                self.split_character_masks.append(field.is_null())
        elif self.is_ascii:
            field = pc.binary_slice(self.text.view(pa.binary()), start, end).view(pa.string())
        else:
            field = pc.utf8_slice_codeunits(self.text, start, end)
        return nullify_where(field, pc.equal(pc.binary_length(field), to_int_scalar(0)))


def _select_records(records: pa.Array, lines: pa.Array, requested_lines: pa.Array) -> pa.Array:
    return records.take(pc.index_in(requested_lines, lines))


def _has_text(records: pa.Array) -> bool:
    return bool(pc.match_substring_regex(records, r"\S").true_count)
