"""The T-SQL tokenizer, and a cursor over its tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from packtrain_sql.errors import DatabaseError
from packtrain_sql.script.splitter import GO_PATTERN, find_nested_comment_end, validate_go_count
from packtrain_ssis.tsql.errors import UnsupportedError

_TOKEN_PATTERN = re.compile(
    rf"(?P<go>{GO_PATTERN})"
    r"|(?P<whitespace>[^\S\n]+|\n|--[^\r\n]*|/\*)"
    r"|(?P<string>N?'(?:[^']+|'')*+')"
    r"""|(?P<quoted_name>\[(?:[^\]]+|\]\])++\]|"(?:[^"]+|"")++")"""
    r"|(?P<number>0x[0-9a-f]*|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)"
    r"|(?P<variable>@[\w@#$]+|\?|(?<![\w:]):[^\W\d]\w*)"
    r"|(?P<word>[\w#][\w@#$]*)"
    r"|(?P<symbol><>|[-+*/%<>!]=|.)",
    re.IGNORECASE | re.MULTILINE,
)
_MAX_INTEGER_DIGITS = 19


class Token(NamedTuple):
    """A token, with its offsets and line number in the script."""

    kind: str
    """One of "string", "quoted_name", "number", "variable", "word", "symbol" and "end"."""
    text: str
    """The source text. A variable is in lower case, and `?` markers are `?0`, `?1` and so on."""
    start: int = 0
    end: int = 0
    line: int = 1

    @property
    def keyword(self) -> str:
        """The upper-case text of a word or symbol. Empty for other kinds, so they match none."""
        if self.kind in ("word", "symbol"):
            return self.text.upper()
        return ""

    @property
    def unquoted_text(self) -> str:
        """The text without its quotes and escapes."""
        if self.kind not in ("string", "quoted_name"):
            return self.text
        closing_quote = self.text[-1]
        return self.text.lstrip("Nn")[1:-1].replace(closing_quote * 2, closing_quote)


_END_TOKEN = Token("end", "")


def tokenize_batches(script: str) -> Iterator[list[Token]]:
    """Yield the tokens of each `GO`-separated batch of `script`, without whitespace or comments."""
    if "\0" in script:
        raise DatabaseError("the SQL contains a NUL character")
    tokens: list[Token] = []
    position = 1 if script.startswith("\ufeff") else 0
    line = 1
    marker_count = 0
    while match := _TOKEN_PATTERN.match(script, position):
        kind = str(match.lastgroup)
        text = match[0]
        end = match.end()
        if text == "/*":
            end = find_nested_comment_end(script, end)
        elif text in ("'", '"', "["):
            raise DatabaseError(f"the {text} on line {line} of the T-SQL is never closed")
        elif text == "?":
            text = f"?{marker_count}"
            marker_count += 1
        elif kind == "variable":
            text = text.lower().replace(":", "@")
        if kind == "go":
            validate_go_count(match)
            yield tokens
            tokens = []
        elif kind != "whitespace":
            tokens.append(Token(kind, text, position, end, line))
        line += script.count("\n", position, end)
        position = end
    yield tokens


def tokenize(text: str) -> list[Token]:
    """Return the tokens of `text`, a fragment of T-SQL without `GO`."""
    return next(tokenize_batches(text))


@lru_cache(maxsize=1024)
def _parse_pattern(pattern: str) -> tuple[frozenset[str], ...]:
    """Return the keywords that each position of a `TokenCursor` pattern accepts."""
    return tuple(frozenset(alternatives.split("|")) for alternatives in pattern.split())


class TokenCursor:
    """A position in `tokens`, for recursive-descent parsing.

    A `pattern` argument is a space-separated sequence of keywords or symbols, each of which can
    list alternatives: `"BEGIN TRAN|TRANSACTION"`. A syntax error raises `UnsupportedError`.
    """

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.tokens = tokens
        self.position = 0

    @property
    def is_at_end(self) -> bool:
        """True if all tokens are consumed."""
        return self.position >= len(self.tokens)

    def peek(self, offset: int = 0) -> Token:
        """Return the token at `offset` from the position, or an "end" token if there is none."""
        index = self.position + offset
        if 0 <= index < len(self.tokens):
            return self.tokens[index]
        return _END_TOKEN

    def matches(self, pattern: str) -> bool:
        """Return True if the next tokens match `pattern`. Consume nothing."""
        first_keywords, *other_keywords = _parse_pattern(pattern)
        if self.peek().keyword not in first_keywords:
            return False
        return all(
            self.peek(offset).keyword in keywords
            for offset, keywords in enumerate(other_keywords, 1)
        )

    def accept(self, pattern: str) -> bool:
        """Consume the next tokens if they match `pattern`, and return whether they did."""
        if not self.matches(pattern):
            return False
        self.position += len(pattern.split())
        return True

    def expect(self, pattern: str) -> None:
        """Consume the next tokens, which must match `pattern`."""
        if not self.accept(pattern):
            raise self.make_syntax_error()

    def make_syntax_error(self) -> UnsupportedError:
        """Return the error that reports the next token as unexpected."""
        if self.is_at_end:
            return UnsupportedError("an incomplete statement")
        return UnsupportedError(f"'{self.peek().text}' at this position")

    def get_tokens_since(self, start: int) -> Sequence[Token]:
        """Return the tokens that were consumed since the position was `start`."""
        return self.tokens[start : self.position]

    def read_token(self) -> Token:
        """Consume and return the next token."""
        if self.is_at_end:
            raise self.make_syntax_error()
        self.position += 1
        return self.peek(-1)

    def read_name(self) -> str:
        """Consume an identifier, and return it without quotes."""
        if self.peek().kind not in ("word", "quoted_name"):
            raise self.make_syntax_error()
        return self.read_token().unquoted_text

    def read_dotted_name(self) -> list[str]:
        """Consume a multi-part name, and return its parts. An omitted part (`a..b`) is empty."""
        parts = [self.read_name()]
        while self.accept("."):
            if self.matches("."):
                parts.append("")
            else:
                parts.append(self.read_name())
        return parts

    def read_integer(self) -> int:
        """Consume and return an integer literal, which may be negative."""
        sign = -1 if self.accept("-") else 1
        digits = self.peek().text
        if not digits.isdecimal() or len(digits) > _MAX_INTEGER_DIGITS:
            raise self.make_syntax_error()
        return sign * int(self.read_token().text)

    def read_list[T](self, read_item: Callable[[], T]) -> list[T]:
        """Consume a comma-separated list, calling `read_item` for each item."""
        items = [read_item()]
        while self.accept(","):
            items.append(read_item())
        return items

    def read_parenthesized(self) -> Sequence[Token]:
        """Consume balanced parentheses, and return the tokens between them."""
        self.expect("(")
        start = self.position
        depth = 1
        while depth:
            keyword = self.read_token().keyword
            if keyword == "(":
                depth += 1
            elif keyword == ")":
                depth -= 1
        return self.tokens[start : self.position - 1]
