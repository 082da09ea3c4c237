"""Each type, from every source to every destination, arrives unchanged or is a named error.

By default the sources divide the column types of the existing tables among them, so each value
reaches each such type from at least two sources. `PACKTRAIN_MATRIX_ROUNDS=20` runs that many seeds,
in which every source writes every column type, with more random values.
"""

import os
import random
import re
from collections import defaultdict
from functools import cache, partial
from itertools import count

import pytest

from packtrain import Package, Task
from packtrain.errors import DefinitionError
from packtrain_flow.task import Flow
from support.type_matrix import destinations, sources
from support.type_matrix.column_types import create_cells, get_columns
from support.type_matrix.comparison import is_null, is_same_value

ROUND_COUNT = int(os.environ.get("PACKTRAIN_MATRIX_ROUNDS", "1"))
RANDOM_VALUE_COUNT = 1 if ROUND_COUNT == 1 else 6
TARGET_STRIDE = 4 if ROUND_COUNT == 1 else 1
DATABASE_KINDS = ("sqlite", "duckdb", "postgresql", "odbc")
SOURCES = {
    "csv": sources.CsvSource,
    "fixed": sources.FixedWidthSource,
    "jsonl": sources.JsonLinesSource,
    "parquet": sources.ParquetSource,
    "excel": sources.ExcelSource,
    "variable": sources.VariableSource,
    "function": sources.FunctionSource,
    **{kind: partial(sources.DatabaseSource, kind=kind) for kind in DATABASE_KINDS},
}
DESTINATIONS = {
    "csv": destinations.CsvDestination,
    "fixed": destinations.FixedWidthDestination,
    "jsonl": destinations.JsonLinesDestination,
    "parquet": destinations.ParquetDestination,
    "excel": destinations.ExcelDestination,
    "variable": destinations.VariableDestination,
    **{
        f"{label} {kind} table": partial(
            destinations.TableDestination, kind=kind, has_targets=has_targets
        )
        for label, has_targets in (("new", False), ("existing", True))
        for kind in DATABASE_KINDS
    },
}


class Environment:
    """The files, databases and variables that sources and destinations use."""

    def __init__(self, directory, databases):
        self.databases = databases
        self.variables = {}
        self._directory = directory
        self._numbers = count()

    def create_name(self):
        return f"t{next(self._numbers)}"

    def create_path(self, extension):
        return self._directory / f"{self.create_name()}.{extension}"

    def get_database(self, kind):
        return self.databases[kind]


class Transfer:
    """Sends cells from the source that `store` creates to `destination`, and collects the `violations`."""

    def __init__(self, runtime, environment, store, destination=None):
        self._runtime = runtime
        self._environment = environment
        self._store = store
        self._destination = destination
        self.violations = []
        self.rejections = {}
        """The error message of each rejected cell."""

    async def send(self, cells):
        """Send the `cells` that often fail a whole flow separately, since a failure repeats it."""
        batches = defaultdict(list)
        for cell in cells:
            batches[may_fail_flow(cell)].append(cell)
        for batch in batches.values():
            await self._send_batch(batch)

    async def _send_batch(self, cells):
        """If the whole flow fails, send parts of `cells` until each failure has one cause."""
        if not cells:
            return
        result, message = await self._run_flow(cells, self._store(tuple(cells)))
        if message is None:
            self._check_rows(cells, result)
        elif len(cells) > 1:
            for part in split_cells(cells, message):
                await self._send_batch(part)
        elif result and result.error.traceback:
            locations = re.findall(r'(packtrain_\S+)", line (\d+)', result.error.traceback)
            self.rejections[cells[0]] = message
            self._add_violation(cells[0], f"traceback at {locations[-1:]}: {message}")
        else:
            self._check_error(cells[0], message)

    async def _run_flow(self, cells, read_settings):
        environment = self._environment
        steps = {"source": {"read": read_settings, "on_error": "redirect"}}
        if self._destination:
            steps["target"] = {"write": self._destination.prepare(cells), "on_error": "redirect"}
        for name in list(steps):
            columns = ["id", "error_column", "error_reason"]
            write_settings = {"variable": f"{name}_errors", "columns": columns}
            steps[f"{name}_log"] = {"input": f"{name}.errors", "write": write_settings}
        values = dict.fromkeys(("written_rows", "source_errors", "target_errors"))
        if "variable" in read_settings:
            values[read_settings["variable"]] = environment.variables[read_settings["variable"]]
        package = Package(
            name="matrix",
            connections={kind: database.url for kind, database in environment.databases.items()},
            variables={name: {"type": "object", "value": value} for name, value in values.items()},
            tasks={"copy": Task(Flow.using(**steps), delay_validation=True)},
        )
        try:
            result = await self._runtime.run(package)
        except DefinitionError as error:
            return None, str(error)
        return result, result.error.message if result.error else None

    def _check_rows(self, cells, result):
        errors = [*result.variables["source_errors"], *(result.variables["target_errors"] or ())]
        messages = {
            parse_row_id(row): f"{row['error_column']}: {row['error_reason']}" for row in errors
        }
        rows = self._destination.read_rows(result) if self._destination else []
        rows_by_id = {int(row["id"]): row for row in rows}
        assert len(rows_by_id) == len(rows)
        for cell in cells:
            if cell.row_id in messages:
                self._check_error(cell, messages[cell.row_id])
                assert cell.row_id not in rows_by_id
            elif self._destination:
                self._check_row(cell, rows_by_id[cell.row_id])

    def _check_row(self, cell, row):
        actual = row.get(cell.column)
        if not is_same_value(cell, actual):
            self._add_violation(cell, f"changed to {actual!r}")
        for name, value in row.items():
            if name not in ("id", cell.column) and not is_null(value):
                self._add_violation(cell, f"NULL in {name} changed to {value!r}")

    def _check_error(self, cell, message):
        self.rejections[cell] = message
        is_invalid_line = "\0" in cell.value and "NUL" in message  # checked before any parsing
        if not mentions_column(message, cell) and not is_invalid_line:
            self._add_violation(cell, f"the error names no column: {message}")
        elif must_arrive(cell):
            self._add_violation(cell, f"rejected: {message}")

    def _add_violation(self, cell, description):
        target = f" into {cell.target}" if cell.target else ""
        self.violations.append(f"{cell.type.name} {cell.value!r}{target}: {description}")


def parse_row_id(error_row):
    """The `id` of a line that could not be split into columns is the whole line."""
    return int(re.search("[0-9]+", str(error_row["id"]))[0])


def mentions_column(message, cell):
    return bool(re.search(rf"\b{cell.column}\b", message))


def must_arrive(cell):
    """A typical value fits any destination that has its type. Not every database has lists."""
    is_typical = cell.value == cell.type.typical and cell.target in (None, "text")
    return is_typical and cell.type.kind != "list"


def may_fail_flow(cell):
    is_out_of_range = not sources.exists_in_python(cell) or cell.value.startswith(
        "9999-12-31 23:00"
    )
    return is_out_of_range or cell.type.kind == "list" or "\0" in cell.value


def select_targets(source_index, targets):
    stride = min(TARGET_STRIDE, len(targets))
    return targets[source_index % stride :: stride]


def split_cells(cells, message):
    """Split `cells`, whose flow failed with `message`, into parts that isolate the cause."""
    culprits = [cell for cell in cells if mentions_column(message, cell) and cell.value in message]
    if len(culprits) == 1:
        return [culprits, [cell for cell in cells if cell not in culprits]]
    if len(get_columns(cells)) == 1:
        return [[cell] for cell in cells]
    columns = [cell.column for cell in get_columns(cells)]
    suspects = [cell.column for cell in get_columns(cells) if mentions_column(message, cell)]
    if not 0 < len(suspects) < len(columns):
        suspects = columns[: len(columns) // 2]
    return [
        [cell for cell in cells if cell.column in suspects],
        [cell for cell in cells if cell.column not in suspects],
    ]


@pytest.fixture
def environment(tmp_path, sqlite_database, duckdb_database, postgres_database, odbc_database):
    databases = (sqlite_database, duckdb_database, postgres_database, odbc_database)
    with duckdb_database.connect():  # the flows share this instance instead of opening the file
        yield Environment(tmp_path, {database.kind: database for database in databases})


@pytest.mark.filterwarnings("ignore:Cell .* is marked as a date")  # it reads as a changed value
@pytest.mark.parametrize("seed", range(ROUND_COUNT))
@pytest.mark.parametrize("source_name", SOURCES)
async def test_value_arrives_unchanged_or_is_named_error(runtime, environment, source_name, seed):
    source = SOURCES[source_name](environment)
    store = cache(source.store)

    def create_source_cells(*, with_targets):
        rng = random.Random(f"{source_name} {seed}")
        select = partial(select_targets, list(SOURCES).index(source_name))
        cells = create_cells(rng, RANDOM_VALUE_COUNT, select if with_targets else lambda _: [None])
        return list(filter(source.can_store, cells))

    # A value that the source rejects reaches no destination, so it is sent only once.
    read_transfer = Transfer(runtime, environment, store)
    await read_transfer.send(create_source_cells(with_targets=False))
    violations = [f"read: {violation}" for violation in read_transfer.violations]
    unreadable = {(cell.type, cell.value) for cell in read_transfer.rejections}
    for with_targets in (False, True):
        cells = create_source_cells(with_targets=with_targets)
        cells = [cell for cell in cells if (cell.type, cell.value) not in unreadable]
        for name, create_destination in DESTINATIONS.items():
            destination = create_destination(environment)
            if destination.has_targets == with_targets:
                transfer = Transfer(runtime, environment, store, destination)
                await transfer.send(cells)
                violations += [f"{name}: {violation}" for violation in transfer.violations]
    assert not violations, "\n".join(violations)
