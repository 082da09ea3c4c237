"""Testing a flow with another source, and reading its row counts."""

import datetime

import pyarrow as pa
import pytest

from packtrain import RefusedError
from packtrain.steps import Read

PACKAGE = """
connections: {erp: {url: "postgresql://nobody@127.0.0.1:1/erp", delay_validation: true}}
variables: {saved: {type: object}}
tasks:
  load:
    flow:
      orders: {read: {connection: erp, table: orders, columns: {id: int, day: date}}}
      large: {filter: id > 1}
      save: {write: {variable: saved}}
"""
ROWS = [{"id": "1", "day": "2027-01-01"}, {"id": "2", "day": "2027-01-02"}]


def generate_rows(ctx):
    return ROWS


@pytest.mark.parametrize(
    "replacement",
    [
        ROWS,
        pa.Table.from_pylist(ROWS),
        generate_rows,
        "orders.csv",
        Read(file="orders.csv", columns={"id": "int", "day": "date"}),
    ],
    ids=["rows", "table", "function", "file", "step"],
)
async def test_replaced_source_keeps_its_declared_columns(project_directory, replacement):
    project_directory.write("orders.csv", "id,day\n1,2027-01-01\n2,2027-01-02\n")
    result = await project_directory.expect_success(PACKAGE, replace={"load/orders": replacement})
    assert list(result.variables["saved"]) == [{"id": 2, "day": datetime.date(2027, 1, 2)}]
    counts = result.tasks["load"].counts
    assert (counts["orders"], counts["save"]) == (2, 1)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("load/order", "main/load: unknown step 'order'; did you mean 'orders'"),
        ("load/large", "only a read step can be replaced, and this is a filter step"),
        ("loads/orders", "unknown task 'loads/orders'"),
    ],
)
async def test_replacement_that_matches_no_source_is_rejected(project_directory, key, message):
    with pytest.raises(RefusedError, match=message):
        await project_directory.run(PACKAGE, replace={key: ROWS})


async def test_counts_are_those_of_committed_work(project_directory, persistent_runtime):
    package = project_directory.write(
        "main.yaml",
        """
        connections: {dw: "sqlite:///dw.db"}
        tasks:
          kept: &load
            flow:
              orders: {read: {rows: [{id: 1}, {id: 2}]}}
              save: {write: {connection: dw, table: orders, create: true}}
          group:
            after: kept
            transaction: required
            sequence: {tasks: {undone: *load, stop: {fail: broken, after: undone}}}
        """,
    )
    for result in (await persistent_runtime.run(package), await persistent_runtime.resume()):
        assert result.tasks["kept"].counts["save"] == 2
        assert result.tasks["group/undone"].counts == {}
