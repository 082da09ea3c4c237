"""Prepares the SQLite file for `ssis try`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from packtrain import Context, Package, Runtime, Task
from packtrain.expressions import parse_type
from packtrain_flow.conversion.arrow_types import to_arrow_type
from packtrain_ssis.formats import translate_reachable
from packtrain_ssis.project import SsisProject
from packtrain_ssis.translation.diagnostics import SavedTable


def get_saved_tables(project: SsisProject, name: str) -> Iterator[SavedTable]:
    """Yield the table metadata saved in the package `name` of `project` and in its descendants."""
    return (
        table
        for package in translate_reachable(project, name)
        for table in package.diagnostics.tables
    )


async def create_missing_tables(tables: Iterable[SavedTable], database: Path) -> list[str]:
    """Create those of `tables` that the SQLite file `database` lacks, and return their names.

    A table that is listed more than once gets the union of the columns.
    """
    created = []

    async def create_tables(ctx: Context) -> None:
        async with ctx.connection("trial") as session:
            required_tables: dict[str, tuple[str, dict[str, pa.Field]]] = {}
            for name, columns in tables:
                if isinstance(name, str) and columns:
                    table_key = session.quote_table(name).casefold()
                    _, fields = required_tables.setdefault(table_key, (name, {}))
                    for key, field in _create_fields(columns).items():
                        fields.setdefault(key, field)
            for name, fields in required_tables.values():
                if await session.table_schema(name) is None:
                    await session.create_table(name, pa.schema(fields.values()))
                    created.append(name)

    connections = {"trial": f"tsql+sqlite:///{database}"}
    package = Package("tables", connections=connections, tasks={"create": Task(create_tables)})
    async with Runtime() as runtime:
        result = await runtime.run(package)
        result.raise_for_status()
    return created


def _create_fields(columns: Mapping[str, str]) -> dict[str, pa.Field]:
    return {
        name.casefold(): pa.field(name, to_arrow_type(parse_type(type_name)))
        for name, type_name in columns.items()
    }
