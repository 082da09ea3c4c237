"""The task types `ssis.configure` and `ssis.fetch`, which read SSIS data from a database."""

import hashlib
import re
from pathlib import Path
from typing import Any

from packtrain import Context, NotFoundError, TaskError, TaskType, system
from packtrain.errors import format_unknown_name
from packtrain.expressions import Variable
from packtrain.model import Text
from packtrain.model.base.source_location import SourceLocation
from packtrain_ssis.control_flow.configurations import NAMESPACE
from packtrain_ssis.control_flow.declarations import read_value
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.project import MSDB_CACHE_DIRECTORY
from packtrain_ssis.source.xml_document import Node

_PROPERTY_PATH = re.compile(
    r"(?i)\\Package\.(?:Variables\[(?P<variable>[^\]]+)\]\.(?:Properties\[Value\]|Value)"
    r"|Connections\[(?P<manager>[^\]]+)\]\.(?:Properties\[)?(?P<name>\w+)\]?)"
)


class Configure(TaskType):
    """Sets variables from the rows of the package configuration `table` that match `filter`."""

    connection: str
    table: Text
    filter: Text

    async def run(self, ctx: Context) -> None:
        async with ctx.connection(self.connection, writes=False) as session:
            query = f"SELECT PackagePath, ConfiguredValue FROM {session.quote_table(self.table)}"
            rows = await session.execute(f"{query} WHERE ConfigurationFilter = ?", [self.filter])
        if not rows.values:
            ctx.log.warning(f"{self.table} has no configuration '{self.filter}'")
        for path, value in rows.values:
            self._apply_row(ctx, path.strip(), value or "")

    def _apply_row(self, ctx: Context, path: str, value: str) -> None:
        """Assign `value` to the variable that corresponds to the SSIS property `path`."""
        match = _PROPERTY_PATH.fullmatch(path)
        if not match:
            raise TaskError(
                f"a table can set only the package's variables and connections, not {path}"
            )
        name = match["variable"] or f"{NAMESPACE}::{match['manager']}.{match['name']}"
        namespace, _, unqualified_name = name.rpartition("::")
        if name.removeprefix("User::") in ctx.variables:
            data_type, _ = ctx.variables.read(Variable(unqualified_name, namespace or None))
            try:
                ctx.variables[name] = read_value(
                    value, str(data_type), Node("", {}, SourceLocation())
                )
            except UnsupportedError:
                raise TaskError(f"the value for {path} is not a valid {data_type}") from None
        elif (
            match["manager"]
            and f"{NAMESPACE}::{match['manager']}.ConnectionString" in ctx.variables
        ):
            raise TaskError(f"a table cannot set {path}; set the ConnectionString")
        else:  # Several packages often share one filter.
            ctx.log.warning(f"the package has no variable or connection at {path}")


class Fetch(TaskType):
    """Copies `package` from msdb to a local file, and assigns its path to the variable `into`."""

    connection: str
    package: Text
    into: str

    async def run(self, ctx: Context) -> None:
        *parent_names, name = re.split(r"[\\/]+", self.package.strip("\\/"))
        async with ctx.connection(self.connection, writes=False) as session:
            hierarchy = await session.execute(
                "SELECT folderid, parentfolderid, foldername FROM msdb.dbo.sysssispackagefolders"
            )
            rows = await session.execute(
                "SELECT packagedata FROM msdb.dbo.sysssispackages WHERE folderid = ? AND name = ?",
                [_find_parent_id(hierarchy.values, parent_names), name],
            )
        if not rows.values:
            raise NotFoundError(f"msdb has no package {self.package}")
        content = bytes(rows.values[0][0])
        digest = hashlib.sha256(content).hexdigest()[:16]
        file = ctx.folder / MSDB_CACHE_DIRECTORY / digest / f"{name}.dtsx"
        await ctx.in_thread(_store_package, file, content)
        ctx.variables[self.into] = str(file)


def _find_parent_id(rows: list[tuple[Any, ...]], names: list[str]) -> Any:
    """Return the `folderid` at the path `names`. Each of `rows` is `(id, parent id, name)`."""
    current_id = next((row_id for row_id, parent_id, _ in rows if parent_id is None), None)
    for name in names:
        child_ids = {
            child_name.casefold(): row_id
            for row_id, parent_id, child_name in rows
            if parent_id == current_id
        }
        if name.casefold() not in child_ids:
            raise NotFoundError(format_unknown_name("msdb folder", name, child_ids))
        current_id = child_ids[name.casefold()]
    return current_id


def _store_package(file: Path, content: bytes) -> None:
    file.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    system.write_atomically(file, content)
