"""Detecting the delimiter and the header of delimited text from a sample of its first rows."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from packtrain.errors import TaskError
from packtrain_flow.files.delimited.field_splitter import FieldSplitter, UnclosedQuoteError
from packtrain_flow.files.header_detection import (
    SAMPLE_ROWS,
    Row,
    count_declared_names,
    find_header,
)
from packtrain_flow.files.settings import ReadFile
from packtrain_flow.files.text_file import MAX_RECORD_SIZE, open_table_text

DELIMITERS = ",;\t|"
_SAMPLE_SIZE = 32 << 10
_MAX_BLANK_LINES = 10_000
_SEP_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]', re.IGNORECASE)


class Dialect(NamedTuple):
    """The result of parsing the sample of a file with one candidate delimiter."""

    splitter: FieldSplitter
    rows: list[Row]
    """The sampled rows that are not blank."""
    header_index: int = 0
    first_data_line: int = 1
    unclosed_quote_line: int | None = None
    """The line of a quote that is not closed within the sample."""
    score: tuple[float, ...] = ()
    """Among several candidates, the dialect with the highest score is selected."""


def detect_dialect(path: Path, settings: ReadFile) -> Dialect:
    """Select the delimiter of `path` that yields the names in `settings`, or rows of one width."""
    file = open_table_text(path, settings, settings.line_end or None, settings.quote)
    skip_lines = settings.skip_rows or 0
    explicit_delimiter = settings.delimiter
    with closing(file.read_segments()) as segments:
        declaration = _SEP_DECLARATION.match(next(segments, b"")[:100].decode(errors="ignore"))
    if declaration:
        skip_lines = max(skip_lines, 1)
        explicit_delimiter = explicit_delimiter or declaration[1]
    default_delimiter = explicit_delimiter or get_default_delimiter(path)
    with closing(file.read_segments(skip_lines)) as segments:
        sample = ""
        while True:
            data = read_at_least(segments, max(len(sample), _SAMPLE_SIZE))
            sample += data.decode()
            delimiters = [default_delimiter]
            if not explicit_delimiter:
                delimiters += [delimiter for delimiter in DELIMITERS if delimiter in sample]
            splitters = [
                FieldSplitter(file, delimiter, settings.quote, settings.escape)
                for delimiter in dict.fromkeys(delimiters)
                if delimiter != settings.escape or delimiter == default_delimiter
            ]
            dialects = [
                _parse_sample(splitter, sample, skip_lines + 1, settings) for splitter in splitters
            ]
            if len(dialects) > 1:
                dialects = [_add_score(dialect, settings) for dialect in dialects]
            best = max(dialects, key=lambda dialect: dialect.score)
            if len(best.rows) > 1 or len(data) < _SAMPLE_SIZE or len(sample) > MAX_RECORD_SIZE:
                break
    if not best.rows:
        if best.unclosed_quote_line:
            raise build_unclosed_quote_error(path, best.unclosed_quote_line)
        return best
    header = best.rows[best.header_index]
    tied = [dialect.splitter.delimiter for dialect in dialects if dialect.score == best.score]
    if len(tied) > 1 and len(header.fields) > 1 and default_delimiter == ",":
        choices = " or ".join(map(repr, tied))
        raise TaskError(
            f"{path}, line {header.line}: fields may be separated by {choices}; set 'delimiter'"
        )
    return best


def get_default_delimiter(path: Path) -> str:
    """Return the delimiter that the suffix of `path` implies."""
    return "\t" if path.suffix.lower() in (".tsv", ".tab") else ","


def read_at_least(segments: Iterator[bytes], min_size: int) -> bytes:
    """Concatenate one or more `segments`, until there are `min_size` bytes or the file ends."""
    data = next(segments, b"")
    while len(data) < min_size and (segment := next(segments, b"")):
        data += segment
    return data


def build_unclosed_quote_error(path: Path, line: int) -> TaskError:
    """Return the error for a quote that is opened on `line` of `path` and never closed."""
    hint = (
        "close it, set quote: '' if quotes are ordinary text, "
        "or set escape: '\\' if a backslash escapes them"
    )
    return TaskError(f"{path}, line {line}: a quote is never closed; {hint}")


def _parse_sample(
    splitter: FieldSplitter, sample: str, first_line: int, settings: ReadFile
) -> Dialect:
    rows = []
    following_lines = []
    next_line = first_line
    offset = 0
    with suppress(UnclosedQuoteError):
        for row, next_line, offset in splitter.parse_rows(sample, first_line):
            if not row.is_blank or _is_headerless_record(row, settings):
                rows.append(row)
                following_lines.append(next_line)
            is_past_limit = next_line > first_line + _MAX_BLANK_LINES
            if len(rows) == SAMPLE_ROWS or (rows and is_past_limit):
                offset = len(sample)
                break
            if is_past_limit:
                reason = f"starts with over {_MAX_BLANK_LINES:,} blank rows; set 'skip_rows'"
                raise TaskError(f"{splitter.file.path} {reason}")
    unclosed_quote_line = next_line if offset < len(sample) else None
    if not rows:
        return Dialect(splitter, rows, unclosed_quote_line=unclosed_quote_line)
    header_index = find_header(rows, settings)
    first_data_line = following_lines[header_index] if settings.header else first_line
    return Dialect(splitter, rows, header_index, first_data_line, unclosed_quote_line)


def _is_headerless_record(row: Row, settings: ReadFile) -> bool:
    """Return True if the blank `row` has an empty string, or a NULL for each declared column."""
    if settings.header:
        return False
    return "" in row.fields or len(row.fields) == len(settings.columns) > 1


def _add_score(dialect: Dialect, settings: ReadFile) -> Dialect:
    """Rank by declared columns, a well-formed header, several columns, and then uniform rows."""
    table = dialect.rows[dialect.header_index :]
    if not table:
        return dialect
    header = table[0]
    field_count = len(header.fields)
    if settings.by_position or not settings.header:
        declared_score = int(len(settings.columns) in (field_count, header.width))
    else:
        declared_score = count_declared_names(header, settings)
    uniform_count = sum(
        not row.error and header.width <= len(row.fields) and row.width <= field_count
        for row in table
    )
    score = declared_score, not header.error, field_count > 1, uniform_count / len(table)
    return dialect._replace(score=score)
