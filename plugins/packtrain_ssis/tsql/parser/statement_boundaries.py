"""Detection of where a statement ends, since T-SQL requires no semicolons.

The tokens that are returned have the syntax that sqlglot cannot parse rewritten.
"""

from collections.abc import Sequence

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.lexer import Token, TokenCursor, tokenize

STATEMENT_KEYWORDS = frozenset({
    "ALTER", "BACKUP", "BEGIN", "BREAK", "BULK", "CHECKPOINT", "CLOSE", "COMMIT", "CONTINUE",
    "CREATE", "DBCC", "DEALLOCATE", "DECLARE", "DELETE", "DENY", "DROP", "ELSE", "END", "EXEC",
    "EXECUTE", "FETCH", "GOTO", "GRANT", "IF", "INSERT", "KILL", "MERGE", "OPEN", "PRINT",
    "RAISERROR", "RECONFIGURE", "RESTORE", "RETURN", "REVERT", "REVOKE", "ROLLBACK", "SAVE",
    "SELECT", "SET", "SHUTDOWN", "TRUNCATE", "UPDATE", "USE", "WAITFOR", "WHILE", "WITH", ";",
})  # fmt: skip
"""The keywords that can start a statement. All are reserved, so none can be an identifier."""
ASSIGNMENT_OPERATORS = "=|+=|-=|*=|/=|%="
_WRITE_VERBS = ("INSERT", "UPDATE", "DELETE")
# The statement keyword that occurs once inside each kind of statement without ending it.
_INNER_KEYWORDS = frozendict(INSERT="SELECT", UPDATE="SET")


def read_clause(cursor: TokenCursor, *, until: str = "") -> list[Token]:
    """Consume and return the tokens before the next statement keyword or the pattern `until`.

    Tokens inside parentheses or a CASE expression never end the clause.
    """
    start = cursor.position
    case_depth = 0
    while not cursor.is_at_end:
        keyword = cursor.peek().keyword
        if keyword == "(":
            cursor.read_parenthesized()
            continue
        if keyword == "CASE":
            case_depth += 1
        elif case_depth:
            if keyword == "END":
                case_depth -= 1
        elif keyword in STATEMENT_KEYWORDS or (until and cursor.matches(until)):
            break
        cursor.read_token()
    return list(cursor.get_tokens_since(start))


def read_expression(cursor: TokenCursor) -> list[Token]:
    """Consume and return one expression from `cursor`. THROW ends it, though it is not reserved."""
    tokens = read_clause(cursor, until=",|THROW")
    if not tokens:
        raise cursor.make_syntax_error()
    return tokens


def read_dml_statement(cursor: TokenCursor) -> list[Token]:
    """Consume a SELECT, INSERT, UPDATE, DELETE or MERGE from `cursor`, with its WITH clause."""
    tokens: list[Token] = []
    if cursor.matches("WITH"):
        tokens += [cursor.read_token(), *read_clause(cursor)]
    verb = cursor.peek().keyword
    if verb == "MERGE":  # T-SQL requires a semicolon after MERGE
        while not cursor.is_at_end and not cursor.matches(";"):
            tokens.append(cursor.read_token())
        return tokens
    if verb not in (*_WRITE_VERBS, "SELECT", "("):
        raise cursor.make_syntax_error()
    if verb != "(":
        tokens.append(cursor.read_token())
    if verb in _WRITE_VERBS and cursor.matches("TOP"):
        raise UnsupportedError(f"{verb} TOP")
    body = _read_statement_body(cursor, verb)
    if verb == "UPDATE":
        body = _normalize_update(body)
    elif verb == "DELETE":
        body = _normalize_delete(body)
    return tokens + body


def _read_statement_body(cursor: TokenCursor, verb: str) -> list[Token]:
    """Consume and return the rest of the statement that starts with `verb`."""
    tokens: list[Token] = []
    expected_keyword = _INNER_KEYWORDS.get(verb)
    while True:
        clause = read_clause(cursor)
        tokens += clause
        if verb == "INSERT" and any(token.keyword in ("VALUES", "SELECT") for token in clause):
            expected_keyword = None
        if expected_keyword == "SELECT" and cursor.matches("EXEC|EXECUTE"):
            raise UnsupportedError("a procedure call")
        if cursor.peek().keyword == expected_keyword:
            expected_keyword = None
        elif not _continues_statement(cursor):
            return tokens
        tokens.append(cursor.read_token())


def _continues_statement(cursor: TokenCursor) -> bool:
    """Return True if the statement keyword at `cursor` belongs to the current statement."""
    previous = cursor.peek(-1).keyword
    return (
        (cursor.matches("SELECT") and previous in ("UNION", "ALL", "EXCEPT", "INTERSECT"))
        or (cursor.matches("FETCH") and previous in ("ROW", "ROWS"))
        or cursor.matches("WITH (|TIES|ROLLUP|CUBE")
        or cursor.matches("MERGE JOIN")
    )


def expand_assignment(
    target: Sequence[Token], operator: Token, value: Sequence[Token]
) -> list[Token]:
    """Return `target operator value` as a simple assignment: `a += b` becomes `a = a + (b)`."""
    if operator.keyword == "=":
        return [*target, operator, *value]
    binary_operator = operator.keyword.removesuffix("=")
    new_value = [*target, *tokenize(f"{binary_operator} ("), *value, *tokenize(")")]
    return [*target, *tokenize("="), *new_value]


def _normalize_update(body: Sequence[Token]) -> list[Token]:
    """Expand the compound assignments in the `body` of an UPDATE."""
    cursor = TokenCursor(body)
    tokens = read_clause(cursor)
    while cursor.matches("WITH"):
        tokens += [cursor.read_token(), *read_clause(cursor)]
    while cursor.matches("SET|,"):
        tokens.append(cursor.read_token())
        target = read_clause(cursor, until=ASSIGNMENT_OPERATORS)
        operator = cursor.read_token()
        value = read_clause(cursor, until=",|FROM|WHERE|OUTPUT|OPTION")
        tokens += expand_assignment(target, operator, value)
    return [*tokens, *body[cursor.position :]]


def _normalize_delete(body: list[Token]) -> list[Token]:
    """Remove the optional FROM before the target in the `body` of a DELETE."""
    if any(token.keyword == "OUTPUT" for token in body):
        raise UnsupportedError("OUTPUT in DELETE")
    if body and body[0].keyword == "FROM":
        return body[1:]
    return body
