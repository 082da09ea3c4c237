"""Splitting an expression into tokens, and reading its literals."""

import re
from decimal import Decimal
from typing import NamedTuple

from packtrain.errors import ExpressionError
from packtrain.expressions.coercion import create_narrower, infer_type
from packtrain.expressions.syntax_tree import Literal
from packtrain.expressions.types import MAX_PRECISION, STRING, DataType, Kind

_TOKEN_PATTERN = r"""(?sx)\s*(?:
      (?P<number>(?:0[xX][0-9a-fA-F]+|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)[a-zA-Z]*)
    | (?P<string>"(?:[^"\\]|\\.)*+")
    | (?P<variable>@\[[^\[\]]+\]|@[^\W\d][\w@$\#]*)
    | (?P<column>\[[^\[\]]+\]|\#[0-9]+|\#\{[^{}]+\})
    | (?P<name>[^\W\d][\w@$\#]*)
    | (?P<symbol>&&|\|\||[=!<>]=|<(?!>)|[-+*/%>&|^!~?:(),.])
    | (?P<end>\Z)
    | (?P<invalid><>|.)
)"""
_HINTS = {
    "'": "text goes in double quotes",
    '"': "the text is not closed",
    "=": "write == to compare",
    "<>": "write != to compare",
}
_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True))
_INTEGER_SUFFIXES = {"": Kind.I4, "u": Kind.UI4, "l": Kind.I8, "ul": Kind.UI8, "lu": Kind.UI8}
_FLOAT_SUFFIXES = {"": Kind.R8, "l": Kind.R8, "f": Kind.R4}


class Token(NamedTuple):
    """A token. `kind` is a group of `_TOKEN_PATTERN`, and `position` is 1-based."""

    kind: str
    text: str
    position: int

    def create_error(self, hint: str) -> ExpressionError:
        """Return the error for this token being unexpected, followed by `hint` if there is one."""
        message = f"unexpected {self.text[:30]} at character {self.position}"
        if self.kind == "end":
            message = "unexpected end"
        if hint:
            message += f": {hint}"
        return ExpressionError(message)


def tokenize(text: str) -> list[Token]:
    """Return the tokens of `text`, ending with one of the kind `end`."""
    tokens = []
    for match in re.finditer(_TOKEN_PATTERN, text):
        kind = str(match.lastgroup)
        token = Token(kind, match[kind], match.start(kind) + 1)
        tokens.append(token)
        if kind == "invalid":
            raise token.create_error(_HINTS.get(token.text, ""))
    return tokens


def parse_string_literal(token: Token) -> Literal:
    """Return the value of the string `token`, with its escapes replaced."""

    def unescape(match: re.Match[str]) -> str:
        if match[1] in _ESCAPES:
            return _ESCAPES[match[1]]
        if len(match[1]) == 5 and int(match[1][1:], 16):
            return chr(int(match[1][1:], 16))
        raise ExpressionError(f"unknown escape {match[0]} in text; write \\\\ for a backslash")

    text = re.sub(r"(?s)\\(x[0-9a-fA-F]{4}|.)", unescape, token.text[1:-1])
    # Escapes are UTF-16 units, so two of them may make one character.
    return Literal(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), STRING)


def parse_number_literal(token: Token, *, negative: bool = False) -> Literal:
    """Return the value and type of the number `token`. Only its suffix selects an integer type.

    The sign, `negative`, is applied here so that the type's minimum value is in range.
    """
    text = token.text.lower()
    sign = "-" if negative else ""
    digits = text.rstrip("ul" if text.startswith("0x") else "ulf")
    suffix = text[len(digits) :]
    if re.fullmatch(r"0x[0-9a-f]{1,40}|[0-9]{1,40}", digits) and suffix in _INTEGER_SUFFIXES:
        data_type = DataType(_INTEGER_SUFFIXES[suffix])
        value = int(sign + digits, 16 if digits.startswith("0x") else 10)
        if value not in data_type.range:
            raise ExpressionError(
                f"{sign}{token.text} does not fit in {data_type.kind}; "
                "a 64-bit integer ends in L, a decimal has a point"
            )
        return Literal(value, data_type)
    if re.fullmatch(r"[0-9]*\.[0-9]*", text) and len(text.lstrip("0")) <= MAX_PRECISION + 1:
        exact = Decimal(sign + text)
        return Literal(create_narrower(infer_type(exact))(exact), infer_type(exact))
    if re.fullmatch(r"[0-9.]+(e[+-]?[0-9]+)?[fl]?", text) and (suffix or "e" in text):
        data_type = DataType(_FLOAT_SUFFIXES[suffix])
        return Literal(create_narrower(data_type)(float(sign + digits)), data_type)
    raise token.create_error("this is not a number of at most 38 digits")
