"""The `sql` task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import StrictInt, field_validator, model_validator

from packtrain import Context, NotFoundError, TaskError, TaskType
from packtrain.contracts.database_session import QueryResult
from packtrain.errors import format_unknown_name
from packtrain.model import Text
from packtrain_sql.connection import get_database
from packtrain_sql.tasks import result_bindings


class Sql(TaskType):
    """Runs a statement or a script, and optionally stores its result in variables."""

    checks_in_run = True
    writes_only_through_sessions = True

    connection: str
    query: Text | None = None
    file: Text | None = None
    generated: bool = False
    """A task or program writes `file`, so it is neither frozen nor compared on resume."""
    encoding: str = "utf-8"
    parameters: Any = ()
    into: Mapping[str, StrictInt | str] | None = None
    first_row: bool = False
    allow_null: bool = True
    result: Literal["first", "last"] = "last"
    rows: str | None = None
    row_count: str | None = None
    autocommit: bool = False

    @field_validator("parameters")
    @classmethod
    def _validate_parameters(cls, parameters: Any) -> Any:
        if not isinstance(parameters, list | tuple | Mapping):
            raise ValueError("expected a list for '?' markers, or a mapping for ':name' markers")
        return parameters

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.query is None) == (self.file is None):
            raise ValueError("expected either a 'query' or a 'file'")
        if self.generated and self.file is None:
            raise ValueError("'generated' goes with 'file'")
        return self

    def get_source_file(self) -> str | None:
        return None if self.generated else self.file

    def bind_source(self, file: Path, content: bytes) -> Self:
        query = _decode_script(file, content, self.encoding)
        return self.model_copy(update={"query": query, "file": None})

    async def check(self, ctx: Context) -> None:
        _, writes = await self._load_script(ctx)
        async with ctx.connection(self.connection, writes=writes, autocommit=self.autocommit):
            pass

    async def run(self, ctx: Context) -> None:
        script, writes = await self._load_script(ctx)
        parameters = result_bindings.bind_outputs(self.parameters, ctx.variables)
        async with ctx.connection(
            self.connection, writes=writes, autocommit=self.autocommit
        ) as session:
            result = await session.execute(script, parameters, first=self.result == "first")
        self._store_result(ctx, result)

    def _store_result(self, ctx: Context, result: QueryResult) -> None:
        """Assign the variables of the output parameters, `into`, `rows` and `row_count`."""
        if (self.into or self.rows) and not result.columns:
            setting = "into" if self.into else "rows"
            raise TaskError(f"the SQL has no result to put in '{setting}'")
        values = dict(result.outputs)
        if self.into:
            row = _get_single_row(result, allow_several=self.first_row)
            for name, column in self.into.items():
                values[name] = row[_find_column_index(column, result.columns)]
        for name, value in values.items():
            result_bindings.assign_variable(ctx.variables, name, value, allow_null=self.allow_null)
        if self.rows:
            for column in result.columns:
                _find_column_index(column, result.columns)  # rejects duplicate names
            ctx.variables[self.rows] = result.as_dicts()
        if self.row_count:
            changed = result.changed
            ctx.variables[self.row_count] = len(result.values) if changed is None else changed

    async def _load_script(self, ctx: Context) -> tuple[str, bool]:
        """Check the target variables, and return the script and whether it may write."""
        output_names = result_bindings.get_output_names(self.parameters)
        for name in (*(self.into or ()), *output_names, self.rows, self.row_count):
            if name:
                ctx.variables.check(name)
        script = self.query or ""
        if self.file is not None:
            script = await ctx.in_thread(_read_script, ctx.locate(self.file), self.encoding)
        database = await get_database(ctx, self.connection)
        if len(script) > database.max_inline_script_length:
            is_read_only = await ctx.in_thread(database.is_read_only_script, script)
        else:
            is_read_only = database.is_read_only_script(script)
        return script, not is_read_only


def _read_script(file: Path, encoding: str) -> str:
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        raise NotFoundError(f"the file {file} does not exist") from None
    except OSError as error:
        raise TaskError(f"cannot read {file}: {error.strerror}") from None
    return _decode_script(file, content, encoding)


def _decode_script(file: Path, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise TaskError(
            f"cannot read {file}: {error}; set 'encoding', or save it as UTF-8"
        ) from None


def _get_single_row(result: QueryResult, *, allow_several: bool) -> tuple[Any, ...]:
    if not result.values:
        raise TaskError("'into' needs one row, but the query gave none")
    if len(result.values) > 1 and not allow_several:
        raise TaskError(
            f"'into' needs one row, but the query gave {len(result.values)}; "
            "choose one with ORDER BY and 'first_row: true', or keep them all with 'rows'"
        )
    return result.values[0]


def _find_column_index(column: int | str, names: tuple[str, ...]) -> int:
    """Resolve `column`, an index or a name, in `names`. An exact match wins over another case."""
    if isinstance(column, int):
        if not 0 <= column < len(names):
            raise TaskError(f"there is no column {column}: they count from 0 to {len(names) - 1}")
        return column
    indices = [index for index, name in enumerate(names) if name == column]
    if not indices:
        folded_name = column.casefold()
        indices = [index for index, name in enumerate(names) if name.casefold() == folded_name]
    if not indices:
        raise TaskError(format_unknown_name("column", column, names))
    if len(indices) > 1:
        raise TaskError(
            f"the query has {len(indices)} columns named '{column}'; rename one with AS"
        )
    return indices[0]
