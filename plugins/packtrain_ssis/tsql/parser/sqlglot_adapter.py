"""Parsing of one SQL statement with sqlglot, configured to leave functions and types as written.

This is the only module that depends on sqlglot's internals. sqlglot has no public option to turn
off the parsing of types, so `_VerbatimParser` overrides the private `Parser._parse_types`.
pyproject.toml therefore has an upper bound on sqlglot's version, and
tests/ssis/test_tsql_parser.py fails if the override stops working.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, override

from sqlglot import exp
from sqlglot.dialects.tsql import TSQL
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.parsers.tsql import TSQLParser

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.lexer import Token, TokenCursor
from packtrain_ssis.tsql.parser.names import read_type
from packtrain_ssis.tsql.types.sql_types import SqlType

# The table hints that are also valid without WITH, as in `FROM t (NOLOCK)`.
_LEGACY_HINTS = (
    "NOLOCK|READUNCOMMITTED|READCOMMITTED|READPAST|ROWLOCK|PAGLOCK|TABLOCK|TABLOCKX|NOEXPAND"
)
_TABLE_HINTS = (
    f"{_LEGACY_HINTS}|UPDLOCK|XLOCK|HOLDLOCK|SERIALIZABLE|NOWAIT|INDEX|FORCESEEK|FORCESCAN"
)
# Identifiers in T-SQL, which sqlglot would parse as the keywords of other dialects.
_NON_TSQL_KEYWORDS = frozenset({
    "ANTI", "ASOF", "DIV", "FALSE", "GLOB", "ILIKE", "INTERVAL", "LATERAL", "LIMIT", "LOCK",
    "NATURAL", "NOTNULL", "OVERLAPS", "QUALIFY", "REGEXP", "RETURNING", "RLIKE", "SEMI", "TRUE",
    "UNNEST", "WINDOW", "XOR",
})  # fmt: skip
_CAST_FUNCTIONS = ("CAST", "TRY_CAST")
_CONVERT_FUNCTIONS = ("CONVERT", "TRY_CONVERT")
_DEFAULT_CAST_LENGTH = 30
_DEFAULT_MAX_RECURSION = 100
# The T-SQL terms that error messages use for sqlglot's argument names and node classes.
_ARGUMENT_DESCRIPTIONS = frozendict(
    for_="FOR XML or FOR JSON",
    pivots="PIVOT or UNPIVOT",
    laterals="APPLY",
    limit_options="TOP with PERCENT or TIES",
    returning="this OUTPUT clause",
    sample="TABLESAMPLE",
    version="FOR SYSTEM_TIME",
    into="INTO at this position",
)
_NODE_DESCRIPTIONS = frozendict(Lateral="APPLY", Dot="a user-defined function or method")


class _VerbatimParser(TSQLParser):
    """A parser that returns every function call as `exp.Anonymous`, and recognizes no type."""

    FUNCTIONS = {}  # noqa: RUF012
    FUNCTION_PARSERS = {}  # noqa: RUF012

    @override
    def _parse_types(self, *_: Any, **__: Any) -> None:
        """Match nothing: `_Preprocessor` has replaced every type with a placeholder."""


class _Preprocessor:
    """Rewrites tokens as text for `_VerbatimParser`.

    It removes hints, and replaces each variable and each cast's type with a placeholder.
    """

    def __init__(self) -> None:
        self.placeholder_values: list[str | SqlType] = []
        """The variable name or type of the placeholders `:p0`, `:p1` and so on."""

    def rewrite_tokens(self, tokens: Sequence[Token]) -> Iterator[str]:
        """Yield the text fragments that replace `tokens`."""
        cursor = TokenCursor(tokens)
        open_calls: list[str] = []  # the keyword before each unclosed parenthesis
        while not cursor.is_at_end:
            if _skip_ignored_clause(cursor):
                continue
            if open_calls and open_calls[-1] in _CAST_FUNCTIONS and cursor.accept("AS"):
                yield f", {self._replace_type(cursor)}"
            elif cursor.accept("("):
                open_calls.append(cursor.peek(-2).keyword)
                yield "("
                if open_calls[-1] in _CONVERT_FUNCTIONS:
                    yield self._replace_type(cursor)
            else:
                token = cursor.read_token()
                if token.keyword == ")" and open_calls:
                    open_calls.pop()
                yield self._rewrite_token(token)

    def _add_placeholder(self, value: str | SqlType) -> str:
        self.placeholder_values.append(value)
        return f":p{len(self.placeholder_values) - 1}"

    def _replace_type(self, cursor: TokenCursor) -> str:
        return self._add_placeholder(read_type(cursor, default_length=_DEFAULT_CAST_LENGTH))

    def _rewrite_token(self, token: Token) -> str:
        if token.kind == "variable":
            return self._add_placeholder(token.text)
        if token.kind == "string":
            return token.text.lstrip("Nn")
        keyword = token.keyword
        if token.kind == "quoted_name" or keyword.startswith("#") or keyword in _NON_TSQL_KEYWORDS:
            # sqlglot strips a leading # even from a quoted name. The added space prevents that,
            # and `parse_statement` removes it again.
            return "[ " + token.unquoted_text.replace("]", "]]") + "]"
        if keyword in ("$", "{", ":", "\\", "`"):
            raise UnsupportedError(f"'{token.text}' at this position")
        return token.text


def _skip_ignored_clause(cursor: TokenCursor) -> bool:
    """Consume a hint or a TOP 100 PERCENT, and return whether there was one."""
    if cursor.matches(f"WITH ( {_TABLE_HINTS}") or cursor.matches("OPTION ("):
        cursor.read_token()
        cursor.read_parenthesized()
        return True
    if cursor.matches(f"( {_LEGACY_HINTS} )|,"):
        cursor.read_parenthesized()
        return True
    if cursor.matches("TOP"):
        # SQL Server's query designer generates this clause, which selects every row.
        text = " ".join(cursor.peek(offset).text.upper() for offset in range(5))
        if match := re.match(r"TOP (100|\( 100 \)) PERCENT", text):
            cursor.position += len(match[0].split())
            return True
    return False


def parse_statement(tokens: Sequence[Token]) -> exp.Expr:
    """Parse `tokens`, which are one query or DML statement, or raise `UnsupportedError`."""
    preprocessor = _Preprocessor()
    text = " ".join(preprocessor.rewrite_tokens(tokens))
    dialect = TSQL()
    try:
        (tree,) = _VerbatimParser(dialect=dialect).parse(dialect.tokenize(text), text)
    except ParseError as error:
        if error.errors and (highlight := error.errors[0].get("highlight")):
            raise UnsupportedError(f"the syntax near '{highlight}'") from None
        raise UnsupportedError("this syntax") from None
    except SqlglotError, ValueError:
        raise UnsupportedError("this syntax") from None
    assert tree is not None
    tree.meta["max_recursion"] = _find_max_recursion(tokens)
    for node in tree.find_all(exp.Placeholder, exp.Identifier):
        if isinstance(node, exp.Placeholder):
            index = int(node.name.removeprefix("p"))
            node.meta["value"] = preprocessor.placeholder_values[index]
        elif node.args.get("quoted"):
            node.set("this", node.name.removeprefix(" "))
    return tree


def _find_max_recursion(tokens: Sequence[Token]) -> int:
    limits = [value.text for option, value in pairwise(tokens) if option.keyword == "MAXRECURSION"]
    if limits and limits[0].isdecimal():
        return int(limits[0])
    return _DEFAULT_MAX_RECURSION


def get_placeholder_value(node: exp.Expr) -> Any:
    """Return the variable name or `SqlType` that `node` replaces; None if it is no placeholder."""
    if isinstance(node, exp.Placeholder):
        return node.meta["value"]
    return None


def get_max_recursion(node: exp.Expr) -> int:
    """Return the recursion limit of the statement that contains `node`."""
    # MAXRECURSION 0 means no limit.
    return int(node.root().meta["max_recursion"]) or 2**31 - 1


def reject_other_arguments(node: exp.Expr, *supported_arguments: str) -> None:
    """Raise `UnsupportedError` if `node` has an argument that is not in `supported_arguments`.

    Each translation calls this, so that no clause is silently ignored.
    """
    for name, value in node.args.items():
        if value and name not in supported_arguments:
            clause = name.strip("_").replace("_", " ").upper()
            default_description = f"{clause} in {node.key.upper()}"
            raise UnsupportedError(_ARGUMENT_DESCRIPTIONS.get(name, default_description))


def make_unsupported_error(node: exp.Expr) -> UnsupportedError:
    """Return the error for a `node` whose class has no translation."""
    class_name = type(node).__name__
    default_description = re.sub("(?<=.)(?=[A-Z])", " ", class_name).upper()
    return UnsupportedError(_NODE_DESCRIPTIONS.get(class_name, default_description))
