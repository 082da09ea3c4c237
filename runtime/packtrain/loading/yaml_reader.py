"""Parsing YAML into dicts and lists that record their line numbers.

This uses PyYAML's parser but not its loader, which reads `10:00` as 600 and `no` as false, and
silently accepts a duplicate key.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from packtrain.errors import DefinitionError, Problem
from packtrain.model.base.source_location import LocatedDict, LocatedList, SourceLocation

MAX_DEPTH = 200
MAX_ALIASED_VALUES = 1_000_000

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_KEYWORD_VALUES = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(r"(?a)(0|-?[1-9]\d{0,18}|-0(?=\.))(\.\d+)?")
# A non-ASCII space in the indentation, after a list's dash, or after a key's colon or a comma.
_UNICODE_SEPARATOR = re.compile(
    r"(?:^[ -]*|[:,{\[] *)([\xa0\u2000-\u200b\u202f\u205f\u2060\u3000])"
)
_QUOTED_TEXT_OR_COMMENT = re.compile(r"\"[^\"]*\"|'[^']*'|(?:^| )#.*")
_HINTS_BY_ERROR_TEXT = {
    "cannot start any token": "quote a value that starts with @ or %, and indent with spaces",
    "mapping values are not allowed": "quote a value that holds ': ', and check the indentation",
    "unknown escape": "put Windows paths and expressions with \\ in single quotes",
    "expected alphabetic": "quote a value that starts with * or &",
    "nesting depth": "containers nest at most 50 deep",
    "UTF-8": "save the file as UTF-8",
}


class LiteralFloat(float):
    """A float that keeps its source text, so that `1.10` stays `1.10` as text or a decimal."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return LiteralFloat, (self._text,)


def read_yaml(content: bytes, file: str) -> tuple[Any, list[Problem]]:
    """Return the document in `content`, from `file`, and its non-fatal problems.

    A problem that prevents parsing raises `DefinitionError`.
    """
    builder = _DocumentBuilder(file)
    try:
        for event in yaml.parse(content, _PARSER):
            builder.handle_event(event)
    except yaml.YAMLError as error:
        raise DefinitionError(
            [*builder.problems, _create_syntax_problem(error, content, file)]
        ) from None
    return builder.document, builder.problems


def find_unicode_spaces(content: bytes, file: str) -> list[Problem]:
    """Return a problem for the first non-ASCII space in `content` that stands as a separator."""
    for line_number, line in enumerate(content.decode(errors="replace").split("\n"), 1):
        if line.isascii():
            continue
        match = _UNICODE_SEPARATOR.search(_QUOTED_TEXT_OR_COMMENT.sub("''", line))
        if match:
            space = match[1]
            message = (
                f"this line contains U+{ord(space):04X} ({unicodedata.name(space).lower()}), "
                "which YAML reads as text; replace each one with an ASCII space"
            )
            return [Problem(message=message, file=file, line=line_number)]
    return []


def _create_syntax_problem(error: yaml.YAMLError, content: bytes, file: str) -> Problem:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line = error.problem_mark.line + 1
        reason = str(error.problem)
        if error.context_mark and error.context_mark.line + 1 != line:
            reason += f" ({error.context} from line {error.context_mark.line + 1})"
    else:
        line = content.count(b"\n", 0, getattr(error, "position", 0)) + 1
        reason = str(getattr(error, "reason", error))
    hints = "".join(
        f"; {hint}" for error_text, hint in _HINTS_BY_ERROR_TEXT.items() if error_text in reason
    )
    return Problem(message=f"not valid YAML: {reason}{hints}", file=file, line=line)


def _parse_scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style or event.tag:
        return text
    if number := _NUMBER.fullmatch(text):
        return LiteralFloat(text) if number[2] else int(text)
    return _KEYWORD_VALUES.get(text, text)


@dataclass(slots=True)
class _OpenCollection:
    """A mapping or list whose end has not been reached."""

    value: LocatedDict | LocatedList
    anchor: str | None
    start_value_count: int
    height: int = 1
    key: str | None = None


class _AnchoredValue(NamedTuple):
    """A value with an anchor. Its size and nesting depth limit the expansion of aliases."""

    value: Any
    value_count: int
    height: int


class _DocumentBuilder:
    """Builds `document` from parser events. A scalar's `height` is 0, a flat list's is 1."""

    def __init__(self, file: str) -> None:
        self.document: Any = None
        self.problems: list[Problem] = []
        self._file = file
        self._stack: list[_OpenCollection] = []
        self._anchors: dict[str | None, _AnchoredValue] = {}
        self._value_count = 0
        self._aliased_value_count = 0
        self._line = 1
        self._document_line = 1

    def handle_event(self, event: Any) -> None:
        self._line = event.start_mark.line + 1
        tag = getattr(event, "tag", None)
        if tag and not tag.endswith(":str"):
            self._record_problem(
                f"YAML tags such as {tag} are not supported; quote a value that starts with !"
            )
        match event:
            case yaml.ScalarEvent():
                self._handle_scalar(event)
            case yaml.CollectionStartEvent():
                self._start_collection(event)
            case yaml.CollectionEndEvent():
                self._end_collection()
            case yaml.DocumentStartEvent():
                self._document_line = self._line
            case yaml.AliasEvent():
                self._handle_alias(event.anchor)

    def _handle_scalar(self, event: yaml.ScalarEvent) -> None:
        parent = self._stack[-1] if self._stack else None
        if parent and parent.key is None and isinstance(parent.value, LocatedDict):
            parent.key = event.value
            if first_line := parent.value.lines.get(parent.key):
                self._record_problem(
                    f"duplicate key '{parent.key}', first written on line {first_line}"
                )
            parent.value.lines[parent.key] = self._line
            return
        value = _parse_scalar(event)
        if event.anchor:
            self._anchors[event.anchor] = _AnchoredValue(value, value_count=1, height=0)
        self._add_value(value, 0)

    def _start_collection(self, event: yaml.CollectionStartEvent) -> None:
        line = self._line
        if self._stack:
            parent = self._stack[-1]
            line = parent.value.lines.get(parent.key, line)
        collection_type = LocatedDict if isinstance(event, yaml.MappingStartEvent) else LocatedList
        value = collection_type(SourceLocation(self._file, line))
        self._stack.append(_OpenCollection(value, event.anchor, self._value_count))
        self._check_depth(0)

    def _end_collection(self) -> None:
        collection = self._stack.pop()
        value_count = self._value_count - collection.start_value_count
        anchored = _AnchoredValue(collection.value, value_count, collection.height)
        self._anchors[collection.anchor] = anchored
        self._add_value(collection.value, collection.height)

    def _handle_alias(self, anchor: str | None) -> None:
        if anchor not in self._anchors:
            raise self._create_fatal_error(
                f"*{anchor} names no anchor above it; quote a value that starts with *"
            )
        value, value_count, height = self._anchors[anchor]
        self._value_count += value_count
        self._aliased_value_count += value_count
        if self._aliased_value_count > MAX_ALIASED_VALUES:
            raise self._create_fatal_error(
                f"aliases expand to more than {MAX_ALIASED_VALUES:,} values"
            )
        self._check_depth(height)
        self._add_value(value, height)

    def _add_value(self, value: Any, height: int) -> None:
        self._value_count += 1
        if not self._stack:
            if self.document is not None and value is not None:
                self._line = self._document_line
                raise self._create_fatal_error(
                    "a file holds one document, but this has a second after ---"
                )
            if value is not None:
                self.document = value
            return
        parent = self._stack[-1]
        parent.height = max(parent.height, height + 1)
        if isinstance(parent.value, LocatedList):
            parent.value.lines[len(parent.value)] = value.place.line if height else self._line
            parent.value.append(value)
        elif parent.key is None:
            raise self._create_fatal_error(
                "a key must be plain text; quote a value that starts with { or ["
            )
        elif parent.key == "<<":
            self._merge_mappings(parent.value, value if isinstance(value, list) else [value])
        else:
            parent.value[parent.key] = value
        parent.key = None

    def _merge_mappings(self, target: LocatedDict, sources: list[Any]) -> None:
        for source in sources:
            if not isinstance(source, dict):
                raise self._create_fatal_error("<< takes a mapping, or a list of them")
            target.update({key: value for key, value in source.items() if key not in target})

    def _check_depth(self, extra_depth: int) -> None:
        if len(self._stack) + extra_depth > MAX_DEPTH:
            raise self._create_fatal_error(
                f"nested more than {MAX_DEPTH} levels deep; containers nest at most 50"
            )

    def _record_problem(self, message: str) -> None:
        self.problems.append(Problem(message=message, file=self._file, line=self._line))

    def _create_fatal_error(self, message: str) -> DefinitionError:
        self._record_problem(message)
        return DefinitionError(self.problems)
