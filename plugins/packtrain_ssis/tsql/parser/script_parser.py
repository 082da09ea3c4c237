"""The parser for a script's control flow.

sqlglot misparses whole batches, so it is given one SQL statement at a time.
"""

import re
from collections.abc import Sequence

from sqlglot import exp

from packtrain_ssis.tsql.errors import TranslationError, UnsupportedError
from packtrain_ssis.tsql.parser.ddl_parser import (
    DdlNode,
    DropTables,
    read_ddl_statement,
    read_table_definition,
)
from packtrain_ssis.tsql.parser.lexer import Token, TokenCursor, tokenize, tokenize_batches
from packtrain_ssis.tsql.parser.names import read_type
from packtrain_ssis.tsql.parser.script_nodes import (
    Batch,
    ControlStatement,
    IfStatement,
    RaiseStatement,
    Script,
    ScriptNode,
    SqlStatement,
    TryStatement,
    WaitStatement,
    WhileStatement,
)
from packtrain_ssis.tsql.parser.sqlglot_adapter import parse_statement
from packtrain_ssis.tsql.parser.statement_boundaries import (
    ASSIGNMENT_OPERATORS,
    STATEMENT_KEYWORDS,
    expand_assignment,
    read_clause,
    read_dml_statement,
    read_expression,
)
from packtrain_ssis.tsql.schema import TableName

_TRANSACTION = "TRAN|TRANSACTION"
# The SET options that have no effect on results, or that restate a default.
_IGNORED_SETTINGS = re.compile(
    r"(NOCOUNT|XACT_ABORT|ARITHABORT|, | )+ (ON|OFF)"
    r"|(ANSI_(NULLS|PADDING|WARNINGS|NULL_DFLT_ON)|QUOTED_IDENTIFIER|CONCAT_NULL_YIELDS_NULL"
    r"|NOCOUNT|XACT_ABORT|ARITHABORT|, | )+ ON|(FMTONLY|NUMERIC_ROUNDABORT) OFF"
    r"|IDENTITY_INSERT .* (ON|OFF)|(LOCK_TIMEOUT|DEADLOCK_PRIORITY|STATISTICS) .*|ROWCOUNT 0"
    r"|DATEFIRST 7|DATEFORMAT MDY|LANGUAGE (US_)?ENGLISH"
    r"|TRANSACTION ISOLATION LEVEL READ (UN)?COMMITTED"
)
_DELAY_PATTERN = re.compile(r"(\d\d?):(\d\d?)(?::(\d\d?(?:\.\d+)?))?")


def parse_script(text: str) -> Script:
    """Parse the T-SQL in `text`. Raise `TranslationError` for an unsupported statement."""
    token_batches = list(tokenize_batches(text))
    variable_names = set()
    for tokens in token_batches:
        for token in tokens:
            if token.kind == "variable":
                variable_names.add(token.text)
            elif token.keyword == "SCOPE_IDENTITY":
                variable_names.add("@@identity")
    parser = _ScriptParser(text)
    batches = [parser.parse_batch(tokens) for tokens in token_batches]
    return Script(batches, frozenset(variable_names))


class _ScriptParser:
    """A recursive-descent parser for the batches of the script `text`, in order."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._database = ""
        self._qualified_names: set[TableName] = set()
        self._cursor = TokenCursor(())
        self._batch = Batch()
        self._table_variables: set[str] = set()
        self._statement_start = 0
        """The index of the first token of the current statement."""

    def parse_batch(self, tokens: Sequence[Token]) -> Batch:
        """Parse `tokens`, the script's next batch."""
        self._cursor = TokenCursor(tokens)
        self._batch = Batch()
        self._table_variables = set()
        for left, middle, right in zip(tokens, tokens[1:], tokens[2:], strict=False):
            if middle.keyword == ".":
                self._qualified_names.add(TableName(left.unquoted_text, right.unquoted_text))
        try:
            while not self._cursor.is_at_end:
                self._batch.body += self._read_statement()
        except UnsupportedError as error:
            raise self._make_translation_error(error) from None
        except RecursionError:
            raise self._make_translation_error("such deep nesting") from None
        return self._batch

    def _make_translation_error(self, construct: object) -> TranslationError:
        """Skip to the end of the current statement, and return an error that quotes it."""
        cursor = self._cursor
        cursor.position = max(cursor.position, self._statement_start + 1)
        while not cursor.is_at_end and cursor.peek().keyword not in STATEMENT_KEYWORDS:
            cursor.read_token()
        return TranslationError(construct, *self._get_statement_source())

    def _get_statement_source(self) -> tuple[str, int]:
        """Return the text and line number of the current statement."""
        tokens = self._cursor.get_tokens_since(self._statement_start) or self._cursor.tokens
        return self._text[tokens[0].start : tokens[-1].end], tokens[0].line

    def _add_sql_statement(self, tree: exp.Expr | DdlNode) -> SqlStatement:
        text, line = self._get_statement_source()
        statement = SqlStatement(tree, text, line, self._database, self._qualified_names)
        self._batch.sql_statements.append(statement)
        return statement

    def _parse_dml(self, tokens: Sequence[Token]) -> SqlStatement:
        tree = parse_statement([self._quote_table_variable(token) for token in tokens])
        return self._add_sql_statement(tree)

    def _quote_table_variable(self, token: Token) -> Token:
        if token.text in self._table_variables:
            return Token("quoted_name", f"[{token.text}]")
        return token

    def _parse_as_select(self, select_list: Sequence[Token]) -> SqlStatement:
        return self._parse_dml([*tokenize("SELECT"), *select_list])

    def _read_statement(self) -> list[ScriptNode]:
        """Consume one statement. An ignored one gives no node, and a block gives several."""
        cursor = self._cursor
        self._statement_start = cursor.position
        if cursor.accept(";"):
            return []
        if cursor.accept("CREATE SCHEMA"):  # a schema is created with its first table
            read_expression(cursor)
            return []
        if cursor.accept("USE"):
            self._database = cursor.read_name()
            return []
        if cursor.accept("UPDATE STATISTICS") or cursor.accept("PRINT"):
            read_expression(cursor)
            return []
        if cursor.matches("SELECT|INSERT|UPDATE|DELETE|MERGE|WITH|("):
            return [self._parse_dml(read_dml_statement(cursor))]
        if cursor.matches("CREATE|DROP|TRUNCATE|ALTER"):
            return [self._add_sql_statement(read_ddl_statement(cursor))]
        if cursor.accept("DECLARE"):
            declarations = cursor.read_list(self._read_declaration)
            return [node for nodes in declarations for node in nodes]
        if cursor.accept("SET"):
            return self._read_set()
        if cursor.accept("RAISERROR"):
            return [self._read_raiserror()]
        if cursor.accept("THROW"):
            return [self._read_throw()]
        if cursor.accept("WAITFOR DELAY"):
            return [self._read_delay()]
        return self._read_control_flow()

    def _read_control_flow(self) -> list[ScriptNode]:
        cursor = self._cursor
        keyword = cursor.peek().keyword
        if cursor.accept("IF"):
            return [self._read_if()]
        if cursor.accept("WHILE"):
            return [WhileStatement(self._read_condition(), self._read_statement())]
        if cursor.accept("BEGIN TRY"):
            self._batch.uses_savepoints = True
            try_body = self._read_block("END TRY")
            cursor.expect("BEGIN CATCH")
            return [TryStatement(try_body, self._read_block("END CATCH"))]
        if cursor.matches(f"BEGIN {_TRANSACTION}") or cursor.matches("COMMIT|ROLLBACK"):
            return [self._read_transaction_control()]
        if cursor.accept("BEGIN"):
            return self._read_block("END")
        if cursor.accept("BREAK|CONTINUE|RETURN"):
            return [ControlStatement(keyword)]
        # The first statement of a batch can call a procedure without EXEC.
        is_implicit_call = (
            cursor.position == 0 and keyword not in STATEMENT_KEYWORDS and keyword != "GO"
        )
        if keyword in ("EXEC", "EXECUTE", "{") or is_implicit_call:
            raise UnsupportedError("a procedure call")
        if keyword in STATEMENT_KEYWORDS:
            raise UnsupportedError(keyword)
        raise cursor.make_syntax_error()

    def _read_if(self) -> IfStatement:
        condition = self._read_condition()
        then_body = self._read_statement()
        while self._cursor.accept(";"):
            pass
        else_body = []
        if self._cursor.accept("ELSE"):
            else_body = self._read_statement()
        return IfStatement(condition, then_body, else_body)

    def _read_block(self, terminator: str) -> list[ScriptNode]:
        nodes = []
        while not self._cursor.accept(terminator):
            nodes += self._read_statement()
        return nodes

    def _read_condition(self) -> SqlStatement:
        """Consume a condition, and return a SELECT that gives 1 if it is true, otherwise NULL."""
        condition = read_expression(self._cursor)
        select_list = [*tokenize("CASE WHEN"), *condition, *tokenize("THEN 1 END")]
        statement = self._parse_as_select(select_list)
        if self._cursor.matches(";"):
            raise self._cursor.make_syntax_error()
        return statement

    def _read_transaction_control(self) -> ControlStatement:
        cursor = self._cursor
        keyword = cursor.read_token().keyword
        self._batch.uses_savepoints = True
        if cursor.accept(f"{_TRANSACTION}|WORK"):
            next_keyword = cursor.peek().keyword
            if not cursor.is_at_end and next_keyword not in (*STATEMENT_KEYWORDS, "THROW"):
                # Skip the name. SAVE is unsupported, so it cannot be that of a savepoint.
                cursor.read_token()
        if keyword == "BEGIN" and not self._batch_contains("COMMIT", "ROLLBACK"):
            raise UnsupportedError("a transaction that does not end in its batch")
        return ControlStatement(keyword)

    def _batch_contains(self, *keywords: str) -> bool:
        return any(token.keyword in keywords for token in self._cursor.tokens)

    def _read_declaration(self) -> list[ScriptNode]:
        """Consume one variable of a DECLARE, and return the assignment of its initial value."""
        cursor = self._cursor
        variable = cursor.read_token()
        if variable.kind != "variable" or cursor.matches("CURSOR"):
            raise UnsupportedError("a cursor")
        cursor.accept("AS")
        if cursor.accept("TABLE"):
            self._read_table_variable(variable.text)
            return []
        self._batch.variable_types[variable.text] = read_type(cursor)
        if not cursor.matches("="):
            return []
        return [self._parse_as_select([variable, cursor.read_token(), *read_expression(cursor)])]

    def _read_table_variable(self, name: str) -> None:
        if self._batch_contains("ROLLBACK"):
            raise UnsupportedError("a table variable in a batch with a ROLLBACK")
        self._table_variables.add(name)
        table = read_table_definition(self._cursor, TableName("", name))
        # A declaration takes effect once, even inside a loop or branch, so it goes at top level.
        self._batch.body.append(self._add_sql_statement(DropTables([table.name], if_exists=True)))
        self._batch.body.append(self._add_sql_statement(table))

    def _read_set(self) -> list[ScriptNode]:
        cursor = self._cursor
        if cursor.peek().kind == "variable":
            variable = cursor.read_token()
            if not cursor.matches(ASSIGNMENT_OPERATORS):
                raise cursor.make_syntax_error()
            operator = cursor.read_token()
            assignment = expand_assignment([variable], operator, read_expression(cursor))
            return [self._parse_as_select(assignment)]
        setting = " ".join(token.unquoted_text.upper() for token in read_clause(cursor))
        if not _IGNORED_SETTINGS.fullmatch(setting):
            raise UnsupportedError(f"SET {setting}")
        return []

    def _read_raiserror(self) -> RaiseStatement:
        cursor = self._cursor
        argument_cursor = TokenCursor(cursor.read_parenthesized())
        arguments = argument_cursor.read_list(lambda: read_expression(argument_cursor))
        if len(arguments) < 3 or arguments[0][0].kind == "number":
            raise UnsupportedError("RAISERROR without a message")
        if cursor.accept("WITH NOWAIT|LOG"):
            cursor.accept(", NOWAIT|LOG")
        message, severity, _state, *message_values = arguments
        select_list = list(severity)
        for value in (message, *message_values):
            select_list += [*tokenize(","), *value]
        return RaiseStatement(self._parse_as_select(select_list))

    def _read_throw(self) -> ScriptNode:
        cursor = self._cursor
        if cursor.peek().kind not in ("number", "variable"):
            return ControlStatement("THROW")
        arguments = cursor.read_list(lambda: read_expression(cursor))
        if len(arguments) != 3:
            raise cursor.make_syntax_error()
        message = arguments[1]
        # The severity of THROW is always 16.
        return RaiseStatement(self._parse_as_select([*tokenize("16,"), *message]))

    def _read_delay(self) -> WaitStatement:
        delay = self._cursor.read_token().unquoted_text
        match = _DELAY_PATTERN.fullmatch(delay)
        if not match:
            raise UnsupportedError(f"the delay {delay}")
        hours, minutes, seconds = match.groups(default="0")
        return WaitStatement(int(hours) * 3600 + int(minutes) * 60 + float(seconds))
