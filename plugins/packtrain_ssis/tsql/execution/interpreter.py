"""The interpreter for a script's variables and control flow.

Only the SQL statements are sent to the database.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from functools import reduce
from typing import Any

from packtrain.contracts.database_session import Parameters, QueryResult
from packtrain_sql.errors import DatabaseError, RejectedRowError
from packtrain_sql.odbc.output_parameters import get_parameter_type
from packtrain_sql.script.splitter import validate_marker_count, validate_parameters_type
from packtrain_sql.session.interface import OutputParameter, SqlSession
from packtrain_ssis.tsql.dialects.base import SqlDialect
from packtrain_ssis.tsql.errors import RaisedError, TranslationError, UnsupportedError
from packtrain_ssis.tsql.execution.catalog import Catalog
from packtrain_ssis.tsql.parser.names import parse_type
from packtrain_ssis.tsql.parser.script_nodes import (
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
from packtrain_ssis.tsql.schema import Table
from packtrain_ssis.tsql.translator.scope import SYSTEM_VARIABLE_TYPES, extract_variables
from packtrain_ssis.tsql.translator.translated_statement import TranslatedStatement
from packtrain_ssis.tsql.types.conversion import convert_value
from packtrain_ssis.tsql.types.sql_types import infer_type

_MIN_ERROR_SEVERITY = 11  # RAISERROR with a lower severity is informational


class Interpreter:
    """One execution of `script` with `parameters`.

    `catalog` translates each statement into `dialect`, and `session` executes the result.
    """

    def __init__(
        self,
        script: Script,
        parameters: Parameters,
        session: SqlSession,
        dialect: SqlDialect,
        catalog: Catalog,
    ) -> None:
        self._script = script
        self._session = session
        self._dialect = dialect
        self._catalog = catalog
        self.variable_types = dict(SYSTEM_VARIABLE_TYPES)
        self._variables: dict[str, Any] = {"@@rowcount": 0, "@@trancount": 0}
        self._output_names: dict[str, str] = {}
        """The name of the output parameter that each variable is bound to."""
        self._result = _make_empty_result()
        self._returns_first_result = False
        self._try_depth = 0
        self._caught_errors: list[DatabaseError] = []
        """The error of each active CATCH block, innermost last."""
        for name, parameter in map_parameters_to_variables(parameters, script).items():
            self._declare_parameter(name, parameter)

    def _declare_parameter(self, name: str, parameter: Any) -> None:
        value = parameter.value if isinstance(parameter, OutputParameter) else parameter
        if isinstance(value, datetime):
            value = value.replace(tzinfo=None)  # a DATETIME stores the wall-clock time
        try:
            sql_type = infer_type(value)
            if isinstance(parameter, OutputParameter):
                declared_type = parse_type(get_parameter_type(parameter._replace(value=value)))
                value = convert_value(value, sql_type, declared_type)
                sql_type = declared_type
                self._output_names[name] = parameter.name
        except UnsupportedError as error:
            raise DatabaseError(f"translated T-SQL does not support {error}") from None
        self.variable_types[name] = sql_type
        self._variables[name] = value

    async def run_script(
        self, *, first_result: bool = False, skipped_statement: SqlStatement | None = None
    ) -> QueryResult:
        """Run the script, and return its last result set, or its first if `first_result` is set.

        `skipped_statement` is the script's final query, if the caller executes that itself.
        """
        self._returns_first_result = first_result
        try:
            for batch in self._script.batches:
                # Not `|=`: the catalog's cache references the previous mapping.
                self.variable_types = self.variable_types | batch.variable_types
                self._variables |= dict.fromkeys(batch.variable_types)
                await self._run_block(
                    [node for node in batch.body if node is not skipped_statement]
                )
            if self._variables["@@trancount"]:
                raise DatabaseError("the SQL leaves a transaction open, which was rolled back")
        except DatabaseError:
            if self._variables["@@trancount"]:
                await self._session.end_attempt(keep=False)
            raise
        outputs = tuple(
            (output_name, self._variables[variable])
            for variable, output_name in self._output_names.items()
        )
        return self._result._replace(outputs=outputs)

    def bind_variables(self, sql: str) -> tuple[str, list[Any]]:
        """Return the translated `sql` with `?` markers, and the current value for each marker."""
        text, names = extract_variables(sql)
        return text, [self._variables.get(name) for name in names]

    async def _run_block(self, nodes: Sequence[ScriptNode]) -> str | None:
        """Run `nodes`. Return "BREAK", "CONTINUE" or "RETURN" if one of these ended the block."""
        for node in nodes:
            if jump := await self._run_node(node):
                return jump
        return None

    async def _run_node(self, node: ScriptNode) -> str | None:
        match node:
            case SqlStatement():
                rows = await self._run_sql(node)
                self._result = self._result.combine_with(rows, first=self._returns_first_result)
            case IfStatement(condition, then_body, else_body):
                if await self._evaluate_condition(condition):
                    return await self._run_block(then_body)
                return await self._run_block(else_body)
            case WhileStatement():
                return await self._run_while(node)
            case TryStatement():
                return await self._run_try(node)
            case RaiseStatement(arguments):
                (row,) = (await self._run_sql(arguments)).values
                severity, message, *message_values = row
                if int(severity or 0) >= _MIN_ERROR_SEVERITY:
                    raise RaisedError(_format_message(str(message), message_values))
            case WaitStatement(seconds):
                await asyncio.sleep(seconds)
            case ControlStatement("THROW"):
                if not self._caught_errors:
                    raise DatabaseError("THROW without arguments is outside a CATCH block")
                raise self._caught_errors[-1]
            case ControlStatement("BEGIN"):
                await self._begin_transaction()
            case ControlStatement("COMMIT" | "ROLLBACK" as keyword):
                await self._end_transaction(keyword)
            case ControlStatement(keyword):
                return keyword
        return None

    async def _evaluate_condition(self, condition: SqlStatement) -> bool:
        (row,) = (await self._run_sql(condition)).values
        self._variables["@@rowcount"] = 0
        return bool(row[0])

    async def _run_while(self, loop: WhileStatement) -> str | None:
        while await self._evaluate_condition(loop.condition):
            jump = await self._run_block(loop.body)
            if jump == "BREAK":
                break
            if jump == "RETURN":
                return jump
        return None

    async def _run_try(self, node: TryStatement) -> str | None:
        self._try_depth += 1
        try:
            return await self._run_block(node.try_body)
        except RejectedRowError as error:  # as on SQL Server, a missing table is not caught
            self._caught_errors.append(error)
        finally:
            self._try_depth -= 1
        outer_message = self._variables.get("@@error_message")
        self._variables["@@error_message"] = str(self._caught_errors[-1])
        try:
            return await self._run_block(node.catch_body)
        finally:
            self._caught_errors.pop()
            self._variables["@@error_message"] = outer_message

    async def _begin_transaction(self) -> None:
        """Increment @@TRANCOUNT. Only the outermost BEGIN creates a savepoint."""
        if not self._variables["@@trancount"]:
            await self._session.begin_attempt()
        self._variables["@@trancount"] += 1

    async def _end_transaction(self, keyword: str) -> None:
        """End one nesting level if `keyword` is "COMMIT", and all levels if it is "ROLLBACK"."""
        if not self._variables["@@trancount"]:
            raise RaisedError(f"{keyword} has no BEGIN TRANSACTION in the same script")
        if keyword == "COMMIT":
            self._variables["@@trancount"] -= 1
        else:
            self._variables["@@trancount"] = 0
        if not self._variables["@@trancount"]:
            self._catalog.invalidate_tables()
            await self._session.end_attempt(keep=keyword == "COMMIT")

    async def _run_sql(self, statement: SqlStatement) -> QueryResult:
        """Translate and execute `statement`, then update @@ROWCOUNT and the assigned variables."""
        try:
            translation = await self._catalog.get_translation(statement, self.variable_types)
            rows = await self._execute_translation(translation)
        except TranslationError:
            raise  # its message already has the line number
        except DatabaseError as error:
            if len(self._script.sql_statements) > 1:
                error.args = (f"line {statement.line}: {error}",)
            raise
        self._variables["@@rowcount"] = len(rows.values) if rows.changed is None else rows.changed
        if not translation.assigned_variables:
            return rows
        if rows.values:
            last_row = rows.values[-1]
            self._variables.update(zip(translation.assigned_variables, last_row, strict=True))
        return _make_empty_result()

    async def _execute_translation(self, translation: TranslatedStatement) -> QueryResult:
        if translation.changes_schema:
            self._catalog.invalidate_tables()
        main_commands = translation.main_commands
        commands = [*translation.setup_commands, *main_commands, *translation.cleanup_commands]
        # A statement is atomic, and inside TRY its failure must not abort the transaction.
        if len(commands) > 1 or self._try_depth:
            async with use_savepoint(self._session):
                results = await self._execute_commands(commands)
        else:
            results = await self._execute_commands(commands)
        if not main_commands:
            return _make_empty_result()
        start = len(translation.setup_commands)
        rows = reduce(QueryResult.combine_with, results[start : start + len(main_commands)])
        needs_identity = "@@identity" in self._script.variable_names
        if needs_identity and translation.insert_target and rows.changed:
            await self._update_identity(translation.insert_target)
        column_names = tuple(column.name for column in translation.columns)
        column_types = [column.type for column in translation.columns]
        decode = self._dialect.decode_result
        values = [tuple(map(decode, row, column_types, strict=False)) for row in rows.values]
        return QueryResult(column_names, values, rows.changed)

    async def _execute_commands(self, commands: Sequence[str]) -> list[QueryResult]:
        return [await self._session.execute(*self.bind_variables(sql)) for sql in commands]

    async def _update_identity(self, table: Table) -> None:
        self._variables["@@identity"] = None
        if table.identity_column:
            rows = await self._session.execute(self._dialect.format_last_identity_query(table))
            self._variables["@@identity"] = rows.values[0][0]


def map_parameters_to_variables(parameters: Parameters, script: Script) -> dict[str, Any]:
    """Return `parameters` keyed by their variable names in `script`: `@name`, or `?0`, `?1`..."""
    validate_parameters_type(parameters)
    if not isinstance(parameters, Mapping):
        validate_marker_count(script.marker_count, len(parameters))
        return {f"?{index}": value for index, value in enumerate(parameters)}
    validate_marker_count(script.marker_count, 0)
    variables = {}
    for name, value in parameters.items():
        variable_name = f"@{name.lower().removeprefix('@')}"
        if variable_name in script.variable_names:
            variables[variable_name] = value
    return variables


@asynccontextmanager
async def use_savepoint(session: SqlSession) -> AsyncIterator[None]:
    """Roll back the block's changes if it raises `DatabaseError`, so `session` remains usable."""
    await session.begin_attempt()
    try:
        yield
    except DatabaseError:
        await session.end_attempt(keep=False)
        raise
    await session.end_attempt(keep=True)


def _make_empty_result() -> QueryResult:
    return QueryResult((), [], None)


def _format_message(message: str, values: Sequence[Any]) -> str:
    """Substitute `values` for the `%s`, `%d` and `%i` in a RAISERROR `message`."""
    if not values:
        return message
    remaining_values = iter(values)
    return re.sub("%[sdi]", lambda _: str(next(remaining_values, "(null)")), message)
