"""Splitting of a SQL script into statements, and binding of parameters to their markers."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from packtrain.errors import format_unknown_name
from packtrain_sql.dialect import Dialect
from packtrain_sql.errors import DatabaseError

LONG_SCRIPT_LENGTH = 20_000
"""The number of characters above which a script is split in a thread."""

GO_PATTERN = r"^[ \t]*[gG][oO](?:[ \t]+(?P<repeats>\d+))?[ \t;]*(?:--[^\r\n]*)?\r?$"
"""A line that separates batches, with an optional repeat count. It requires `re.MULTILINE`."""

_COMMENT_DELIMITER = re.compile(r"/\*|\*/")
# These patterns match a statement's `normalized_text`.
_ROUTINE_BODY = re.compile(
    r"CREATE (TEMP\w* )?TRIGGER\b.*\bBEGIN\b|CREATE\b.*\bBEGIN ATOMIC\b(?! END$)"
)
_QUERY = re.compile(r"[( ]*(SELECT|VALUES|WITH|FROM|TABLE)\b")
_WRITE = re.compile(r"\b(INSERT|UPDATE|DELETE|MERGE|INTO|NEXTVAL|SETVAL|\w*CHECKPOINT)\b")
_ROW_CHANGE = re.compile(r"(WITH\b.*\) ?)?(INSERT|UPDATE|DELETE|MERGE|REPLACE INTO|TRUNCATE)\b")
_SESSION_CHANGE = re.compile(
    r"(SET(?! LOCAL\b)|RESET|USE|ATTACH|LOAD|LISTEN|PREPARE|DECLARE)\b|PRAGMA\b.*[=(]"
    r"|CREATE (OR REPLACE )?(GLOBAL |LOCAL )?TEMP|.*(\bTEMP\.|\bINTO TEMP|#|SET_CONFIG|_ADVISORY_)"
)


class Statement(NamedTuple):
    """One statement of a script, with the values of its parameter markers."""

    parts: tuple[str, ...]
    """The text before, between and after the markers."""
    values: tuple[Any, ...] = ()
    """The value of each marker."""
    code: str = ""
    """The text in upper case, without comments, and with `''` for each string or quoted name."""
    line: int = 1
    """The line of the script on which the statement starts."""
    outputs: tuple[str, ...] = ()
    """The names of the output parameters whose values are in the statement's last result set."""

    @property
    def text(self) -> str:
        """The text with `?` for each marker."""
        return "?".join(self.parts)

    def render(self, format_marker: Callable[[int], str]) -> str:
        """Return the text with `format_marker(index)` for each marker."""
        fragments = (format_marker(index) + part for index, part in enumerate(self.parts[1:]))
        return self.parts[0] + "".join(fragments)

    @property
    def keyword(self) -> str:
        """The first keyword, in upper case."""
        return re.split(r"\W", self.code.lstrip("( "), maxsplit=1)[0]

    @property
    def only_reads(self) -> bool:
        """True for a query with no write clause. On a server, its functions can still write."""
        return bool(_QUERY.match(self.code)) and not _WRITE.search(self.code)

    @property
    def changes_rows(self) -> bool:
        """True if the statement inserts, updates or deletes rows."""
        return bool(_ROW_CHANGE.match(self.code))

    @property
    def changes_session(self) -> bool:
        """True if the statement can change session state, such as settings or temporary tables."""
        return bool(_SESSION_CHANGE.match(self.code))


def parse_statements(
    script: str, parameters: Sequence[Any] | Mapping[str, Any], dialect: Dialect
) -> list[Statement]:
    """Split `script` by the rules of `dialect`, and bind `parameters` to its markers.

    A mapping binds to `:name` markers, and a sequence to `?` markers. If `parameters` is empty,
    `?` is not a marker, so that it can be used as an operator.
    """
    validate_parameters_type(parameters)
    statements = []
    if isinstance(parameters, Mapping):
        for statement in split_statements(script, dialect, "name"):
            values = tuple(_get_parameter(name, parameters) for name in statement.values)
            statements.append(statement._replace(values=values))
        return statements
    marker_kind = "position" if parameters else None
    unbound_statements = list(split_statements(script, dialect, marker_kind))
    marker_count = sum(len(statement.values) for statement in unbound_statements)
    validate_marker_count(marker_count, len(parameters))
    remaining_values = iter(parameters)
    for statement in unbound_statements:
        values = tuple(next(remaining_values) for _ in statement.values)
        statements.append(statement._replace(values=values))
    return statements


def validate_parameters_type(parameters: Sequence[Any] | Mapping[str, Any]) -> None:
    """Raise `DatabaseError` if `parameters` is a string, which would bind as its characters."""
    if isinstance(parameters, str | bytes):
        raise DatabaseError("expected a list or a mapping of parameters, not text")


def validate_marker_count(marker_count: int, parameter_count: int) -> None:
    """Raise `DatabaseError` unless `marker_count` equals the positional `parameter_count`."""
    if marker_count != parameter_count:
        raise DatabaseError(
            f"the SQL has {marker_count} '?' marker(s), "
            f"but there are {parameter_count} parameter(s)"
        )


def _get_parameter(name: str, parameters: Mapping[str, Any]) -> Any:
    if name not in parameters:
        raise DatabaseError(format_unknown_name("SQL parameter", name, parameters))
    return parameters[name]


def split_statements(
    script: str, dialect: Dialect, marker_kind: str | None = None
) -> Iterator[Statement]:
    """Yield the statements of `script`, by the rules of `dialect`.

    `marker_kind` is "position" for `?` markers, "name" for `:name` markers, or None for no
    markers. The `values` of each statement are the names of its markers.
    """
    builder = _StatementBuilder()
    line = 1
    for kind, text in _tokenize(script.removeprefix("\ufeff"), dialect):
        is_separator = kind == "semicolon" and not dialect.sends_batches
        if kind == "go" or (is_separator and builder.ends_at_semicolon()):
            yield from builder.build_statement()
            builder = _StatementBuilder()
        elif kind == marker_kind:
            builder.add_marker(text.removeprefix(":"), line)
        elif kind == "quoted":
            builder.add_text(text, "''", line)
        elif kind == "comment":
            builder.add_text(text, " ", line)
        else:
            builder.add_text(text, text, line)
        line += text.count("\n")
    yield from builder.build_statement()


def validate_go_count(match: re.Match[str]) -> None:
    """Raise `DatabaseError` if `match`, a match of `GO_PATTERN`, has a repeat count besides 1."""
    if int(match["repeats"] or 1) != 1:
        raise DatabaseError(f"'GO {match['repeats']}' cannot repeat a batch; use a 'for' loop")


def find_nested_comment_end(script: str, start: int) -> int:
    """Return the offset in `script` after the nestable comment whose `/*` ends at `start`."""
    depth = 1
    for delimiter in _COMMENT_DELIMITER.finditer(script, start):
        depth += 1 if delimiter[0] == "/*" else -1
        if depth == 0:
            return delimiter.end()
    line = script.count("\n", 0, start) + 1
    raise DatabaseError(f"the comment that starts on line {line} is never closed")


def _find_comment_end(script: str, start: int, dialect: Dialect) -> int:
    if dialect.nests_comments:
        return find_nested_comment_end(script, start)
    offset = script.find("*/", start)
    if offset < 0:
        return len(script)
    return offset + len("*/")


@cache
def _compile_token_pattern(quoted_patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Return the pattern that finds quoted text, comments, separators and parameter markers."""
    return re.compile(
        rf"(?P<quoted>{'|'.join(quoted_patterns)})"
        r"|(?P<comment>--[^\r\n]*|/\*)"
        rf"|(?P<go>{GO_PATTERN})"
        r"|(?P<semicolon>;)"
        r"|(?P<position>\?(?!\d))"
        r"""|(?<![\w:'"\]]):(?P<name>[^\W\d]\w*)""",
        re.DOTALL | re.MULTILINE,
    )


def _tokenize(script: str, dialect: Dialect) -> Iterator[tuple[str, str]]:
    """Yield the kind and text of each token. The kind of the text between tokens is "code"."""
    token_pattern = _compile_token_pattern(dialect.quoted)
    position = 0
    while match := token_pattern.search(script, position):
        if match.start() > position:
            yield "code", script[position : match.start()]
        kind = str(match.lastgroup)
        position = match.end()
        if kind == "go":
            validate_go_count(match)
        elif match[0] == "/*":
            position = _find_comment_end(script, position, dialect)
        yield kind, script[match.start() : position]
    yield "code", script[position:]


class _StatementBuilder:
    """Accumulates the tokens of one statement."""

    def __init__(self) -> None:
        self._parts: list[list[str]] = [[]]
        self._marker_names: list[str] = []
        self._code_fragments: list[str] = []
        self._start_line = 0
        """0 until the first token that is not whitespace or a comment."""
        self._parenthesis_depth = 0
        self._has_routine_body = False
        self._index_after_semicolon = 0

    def add_text(self, text: str, code: str, line: int) -> None:
        """Append `text`, which starts on `line`. `code` represents it in `Statement.code`."""
        if not self._start_line:
            if not code.strip():
                return
            whitespace_length = len(text) - len(text.lstrip())
            self._start_line = line + text.count("\n", 0, whitespace_length)
            text = text[whitespace_length:]
        self._parts[-1].append(text)
        self._code_fragments.append(code)
        self._parenthesis_depth += code.count("(") - code.count(")")

    def add_marker(self, name: str, line: int) -> None:
        """Append the marker `name`, which is on `line`."""
        self.add_text("", "?", line)
        self._parts.append([])
        self._marker_names.append(name)

    def ends_at_semicolon(self) -> bool:
        """Record a semicolon, and return True if it ends the statement.

        It does not inside parentheses, or inside the body of a trigger or function.
        """
        if self._parenthesis_depth > 0:
            return False
        latest_code = _normalize_code(self._code_fragments[self._index_after_semicolon :])
        self._index_after_semicolon = len(self._code_fragments) + 1
        if self._has_routine_body:
            return latest_code == "END"
        self._has_routine_body = bool(_ROUTINE_BODY.match(latest_code))
        return not self._has_routine_body

    def build_statement(self) -> Iterator[Statement]:
        """Yield the statement, or nothing if it is empty."""
        code = _normalize_code(self._code_fragments).strip("; ")
        if code:
            parts = tuple(map("".join, self._parts))
            yield Statement(parts, tuple(self._marker_names), code, self._start_line)


def _normalize_code(fragments: list[str]) -> str:
    return " ".join("".join(fragments).upper().split())
