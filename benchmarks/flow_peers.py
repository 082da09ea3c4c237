"""The job of flow.py in other tools: `flow_peers.py TOOL URL`, in the directory of orders.csv."""

import sqlite3
import sys
import tempfile
from contextlib import closing

CUSTOMERS = "SELECT code AS customer, customer_key FROM customer"


def connect_adbc(url):
    if url.startswith("sqlite"):
        from adbc_driver_sqlite import dbapi

        return dbapi.connect(url.removeprefix("sqlite:///"))
    from adbc_driver_postgresql import dbapi

    return dbapi.connect(url)


def with_dlt(url):
    """Its fastest path: Arrow batches, loaded as Parquet."""
    import dlt
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    with connect_adbc(url) as connection, connection.cursor() as cursor:
        cursor.execute(CUSTOMERS)
        customers = cursor.fetch_arrow_table().combine_chunks()

    @dlt.resource
    def sales():
        types = csv.ConvertOptions(column_types={"price": pa.float64()})
        for rows in csv.open_csv("orders.csv", csv.ReadOptions(block_size=8 << 20), None, types):
            found = pc.index_in(rows["customer"], customers["customer"])
            rows = rows.append_column("total", pc.multiply(rows["qty"], rows["price"]))
            yield rows.append_column("customer_key", customers["customer_key"].chunk(0).take(found))

    is_sqlite = url.startswith("sqlite")
    url = url if is_sqlite else url.replace("@", ":unused@")  # dlt insists on a password
    destination = (dlt.destinations.sqlalchemy if is_sqlite else dlt.destinations.postgres)(url)
    with tempfile.TemporaryDirectory() as directory:
        dataset = "main" if is_sqlite else "warehouse"
        pipeline = dlt.pipeline("load", directory, destination=destination, dataset_name=dataset)
        pipeline.run(sales, loader_file_format="parquet")


def with_polars(url):
    """All in memory, written through ADBC."""
    import polars as pl

    with connect_adbc(url) as connection:
        customers = pl.read_database(CUSTOMERS, connection)
        orders = pl.read_csv("orders.csv", schema_overrides={"price": pl.Float64, "day": pl.Date})
        sales = orders.with_columns(total=pl.col("qty") * pl.col("price"))
        sales = sales.join(customers, on="customer", how="left", maintain_order="left")
        sales.write_database("sales", connection, if_table_exists="append", engine="adbc")
        connection.commit()


def with_pandas(url):
    """`to_sql`, over sqlite3 as by default, and over ADBC for PostgreSQL."""
    import pandas as pd

    is_sqlite = url.startswith("sqlite")
    connection = sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else connect_adbc(url)
    with closing(connection):
        day = {} if is_sqlite else {"engine": "pyarrow", "dtype_backend": "pyarrow"}
        orders = pd.read_csv("orders.csv", **day)
        orders["total"] = orders["qty"] * orders["price"]
        sales = orders.merge(pd.read_sql(CUSTOMERS, connection), on="customer", how="left")
        sales.to_sql("sales", connection, if_exists="append", index=False)
        connection.commit()


if __name__ == "__main__":
    {"dlt": with_dlt, "polars": with_polars, "pandas": with_pandas}[sys.argv[1]](sys.argv[2])
