"""Each workload as a package, with the tables that it starts from and the output that it leaves."""

from typing import NamedTuple


class Table(NamedTuple):
    definitions: str
    file: str | None = None
    """The CSV file with its initial rows."""
    columns: str = ""
    """The columns that `file` has, if not all."""


class Workload(NamedTuple):
    title: str
    task: dict
    tables: dict[str, Table]
    output: str
    """A table, or a file whose rows must also have the same order."""


def create_workloads(shape):
    definitions = shape.format_definitions()
    types = shape.get_flow_types()
    empty = Table(definitions)
    filled = Table(definitions, "orders.csv")
    keyed = f"{definitions}, PRIMARY KEY (id)"
    members = Table(
        "code TEXT, name TEXT, city TEXT, valid_from DATE DEFAULT '2020-01-01', valid_to DATE",
        "members.csv",
        "(code, name, city)",
    )

    def flow(**steps):
        return {"flow": steps}

    def read(file):
        return {"read": {"file": file, "columns": types}}

    def save(**settings):
        return {"write": {"connection": "dw", "table": "sales", **settings}}

    def load(file):
        return flow(source=read(file), save=save())

    def transform(**step):
        return flow(source={"read": "orders.parquet"}, step=step, save={"write": "out.parquet"})

    read_table = {"read": {"connection": "dw", "table": "orders"}}
    totals = {"orders": "count(*)", "units": "sum(qty)"}
    dimension = {
        "connection": "dw",
        "table": "members",
        "keys": "code",
        "type2": ["name", "city"],
        "from": "valid_from",
        "to": "valid_to",
        "effective": '(DT_DBDATE)"2027-01-01"',
    }
    update = {
        "connection": "dw",
        "query": "UPDATE sales SET qty = ? WHERE id = ?",
        "parameters": ["qty", "id"],
    }
    return {
        "csv_load": Workload("CSV into a table", load("orders.csv"), {"sales": empty}, "sales"),
        "table_copy": Workload(
            "A table into another",
            flow(source=read_table, save=save()),
            {"orders": filled, "sales": empty},
            "sales",
        ),
        "upsert": Workload(
            "Upsert",
            flow(source=read("changes.csv"), save=save(mode="upsert", keys="id")),
            {"sales": Table(keyed, "orders.csv")},
            "sales",
        ),
        "jsonl_load": Workload(
            "JSON Lines into a table", load("orders.jsonl"), {"sales": empty}, "sales"
        ),
        "csv_export": Workload(
            "A table to CSV",
            flow(source=read_table, save={"write": "out.csv"}),
            {"orders": filled},
            "out.csv",
        ),
        "derive": Workload(
            "CSV, derive, Parquet",
            flow(
                source=read("orders.csv"),
                priced={"derive": {"total": "qty * price"}},
                save={"write": "out.parquet"},
            ),
            {},
            "out.parquet",
        ),
        "file_loop": Workload(
            "A loop over small CSV files",
            {"foreach": {"files": "small/*.csv", "tasks": {"load": load({"expr": "@item"})}}},
            {"sales": empty},
            "sales",
        ),
        "sort": Workload("Sort", transform(sort=["customer", "id"]), {}, "out.parquet"),
        "aggregate": Workload(
            "Aggregate",
            transform(aggregate={"by": "customer", "columns": totals}),
            {},
            "out.parquet",
        ),
        "dimension": Workload(
            "Type 2 dimension",
            flow(source={"read": "member_changes.csv"}, save={"dimension": dimension}),
            {"members": members},
            "members",
        ),
        "excel_load": Workload(
            "Excel into a table", load("orders.xlsx"), {"sales": empty}, "sales"
        ),
        "row_update": Workload(
            "An UPDATE for each row",
            flow(
                source={"read": {"file": "updates.csv", "columns": {"id": "int", "qty": "int"}}},
                save={"sql": update},
            ),
            {"sales": Table(keyed, "base.csv")},
            "sales",
        ),
        "join": Workload(
            "Join",
            flow(
                customers={"read": "customers.parquet"},
                source={"read": "orders.parquet"},
                joined={"join": {"with": "customers", "keys": "customer"}},
                save={"write": "out.parquet"},
            ),
            {},
            "out.parquet",
        ),
        "duplicates": Workload(
            "1% duplicate keys, redirected",
            flow(
                source=read("duplicates.csv"),
                save=save(on_error="redirect"),
                rejects={"input": "save.errors", "write": "rejects.csv"},
            ),
            {"sales": Table(keyed)},
            "sales",
        ),
    }
