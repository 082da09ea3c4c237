"""The Arrow batch methods of `SqlSession`, on every database."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from packtrain import NotFoundError
from packtrain_sql.errors import DatabaseError, RejectedRowError

TEXTS = ["", None, 'a "b", c\\N', "line\r\nbreak\n\\.\n", "žąsis 🦆 ? :x %s"]
EVERY_TYPE = pa.record_batch(
    {
        "id": [1, 2, 3, -(2**63), 2**63 - 1],
        'Odd "name"? %s': TEXTS,
        "flag": [True, False, None, True, True],
        "ratio": [0.1, None, -1e300, 1 / 3, 2.0],
        "price": pa.array(
            [Decimal("0.10"), Decimal("-9999999999.99"), None, Decimal(0), Decimal(7)],
            pa.decimal128(12, 2),
        ),
        "tiny": pa.array([Decimal("1e-10"), Decimal(0), None, None, None], pa.decimal128(20, 10)),
        "day": [date(2027, 1, 31), None, date(1, 1, 1), date(9999, 12, 31), None],
        "at": [datetime(2027, 1, 31, 1, 2, 3, 456), datetime(2027, 1, 1), None, None, None],
        "zoned": [datetime(2027, 1, 31, 1, 2, 3, tzinfo=UTC), None, None, None, None],
        "clock": [time(1, 2, 3), None, time(0), None, None],
        "bytes": [b"\x00\xff", b"", None, b"\\x", None],
    }
)
CREATE_PEOPLE = "CREATE TABLE people (id INT PRIMARY KEY, name VARCHAR(20) NOT NULL)"


def make_people_batch(*rows):
    return pa.record_batch({"id": [row[0] for row in rows], "name": [row[1] for row in rows]})


async def test_insert_and_read_round_trip_every_type(database, run_in_session, read_table):
    async def use_session(session):
        await session.create_table("Every Type", EVERY_TYPE.schema, ["id"])
        await session.insert("Every Type", EVERY_TYPE)
        query = f"SELECT * FROM {session.quote_table('Every Type')}"
        return await session.table_schema("Every Type"), await read_table(
            session, query, batch_size=2
        )

    schema, table = await run_in_session(database, use_session)
    assert table.sort_by("id").to_pylist() == EVERY_TYPE.sort_by("id").to_pylist()
    assert schema.names == EVERY_TYPE.schema.names
    assert schema.types == table.schema.types
    assert schema.types == EVERY_TYPE.schema.types


async def test_insert_writes_dictionary_and_null_columns_as_values(database, run_in_session):
    batch = pa.record_batch(
        {
            "a": pa.array(["x", None]).dictionary_encode(),
            "b": pa.array(["y", ""], pa.large_string()),
            "c": pa.nulls(2),
            "d": pa.array(["z", "w"], pa.string_view()),
        }
    )

    async def use_session(session):
        await session.create_table("t", batch.schema)
        await session.insert("t", batch)
        await session.insert("t", batch.slice(0, 0))

    await run_in_session(database, use_session)
    assert database.run_sql("SELECT * FROM t") == [("x", "y", None, "z"), (None, "", None, "w")]


async def test_insert_preserves_row_order_of_large_batch(database, run_in_session, read_table):
    batch = make_people_batch(*((n, f"n{n}") for n in range(9001)))

    async def use_session(session):
        await session.execute(CREATE_PEOPLE)
        await session.insert("people", batch)
        return await read_table(
            session, "SELECT * FROM people WHERE id >= ? ORDER BY id; -- all", [0], 4000
        )

    assert (await run_in_session(database, use_session)).to_pylist() == batch.to_pylist()


async def test_missing_table_leaves_transaction_usable(database, run_in_session, read_table):
    async def use_session(session):
        assert await session.table_schema("people") is None
        await session.execute(CREATE_PEOPLE)
        assert await session.table_schema("nobody") is None
        assert await session.table_schema("nowhere.nobody") is None
        with pytest.raises(NotFoundError, match="nobody"):
            await session.query_schema("SELECT * FROM nobody")
        assert (await session.table_schema("PEOPLE")).names == ["id", "name"]
        return await read_table(session, "SELECT name, id FROM people")

    empty = await run_in_session(database, use_session)
    assert (len(empty), empty.schema.field("name").type) == (0, pa.string())
    assert pa.types.is_integer(empty.schema.field("id").type)
    assert database.run_sql("SELECT * FROM people") == []


@pytest.mark.parametrize("autocommit", [False, True])
async def test_cursor_does_not_see_later_writes(database, run_in_session, autocommit):
    async def use_session(session):
        await session.execute("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2), (3)")
        cursor = await session.open_cursor("SELECT n FROM t")
        while (batch := await session.fetch(cursor, 1)) is not None:
            await session.insert("t", batch)

    await run_in_session(database, use_session, autocommit=autocommit)
    assert database.run_sql("SELECT count(*) FROM t") == [(6,)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
async def test_upsert_updates_inserts_and_uses_last_duplicate(database, run_in_session, key):
    async def use_session(session):
        await session.execute(f"CREATE TABLE people (id INT {key}, name TEXT, kept INT DEFAULT 0)")
        await session.execute("INSERT INTO people VALUES (1, 'old', 7), (2, 'same', 8)")
        await session.upsert(
            "people", make_people_batch((1, "a"), (3, "b"), (1, "c"), (3, None)), ["id"]
        )
        await session.upsert("people", make_people_batch((4, "d")), ["id"])
        await session.upsert("people", make_people_batch((4, "d"), (5, "e")), ["id", "name"])
        with pytest.raises(RejectedRowError, match="NULL") as rejection:
            await session.upsert("people", make_people_batch((6, "x"), (None, "y")), ["id"])
        assert rejection.value.column == "id"

    await run_in_session(database, use_session)
    assert database.run_sql("SELECT * FROM people ORDER BY id") == [
        (1, "c", 7), (2, "same", 8), (3, None, 0), (4, "d", 0), (5, "e", 0),
    ]  # fmt: skip


async def test_upsert_handles_full_rows_and_key_only_rows(database, run_in_session):
    async def use_session(session):
        await session.execute(f"{CREATE_PEOPLE}; CREATE TABLE ids (id INT PRIMARY KEY)")
        for batch in (
            make_people_batch((1, "a"), (2, "b")),
            make_people_batch((2, "c"), (3, "d"), (2, "e")),
        ):
            await session.upsert("people", batch.select(["name", "id"]), ["id"])
            await session.upsert("ids", batch.select(["id"]), ["id"])

    await run_in_session(database, use_session)
    assert database.run_sql("SELECT * FROM people ORDER BY id") == [(1, "a"), (2, "e"), (3, "d")]
    assert database.run_sql("SELECT * FROM ids ORDER BY id") == [(1,), (2,), (3,)]


async def test_execute_each_runs_once_per_row_in_order(database, run_in_session):
    async def use_session(session):
        await session.execute(f"{CREATE_PEOPLE}; INSERT INTO people VALUES (1, ''), (2, '')")
        changes = make_people_batch((1, "a"), (2, "b"), (1, "c")).select(["name", "id"])
        await session.execute_each(
            "UPDATE people SET name = name || ? || '?' WHERE id = ?", changes
        )

    await run_in_session(database, use_session)
    assert database.run_sql("SELECT name FROM people ORDER BY id") == [("a?c?",), ("b?",)]


@pytest.mark.parametrize("autocommit", [False, True])
async def test_attempt_rollback_preserves_other_attempts(database, run_in_session, autocommit):
    async def use_session(session):
        await session.execute(CREATE_PEOPLE)
        rejected_columns = []
        for rows in ([(1, "a")], [(2, "b"), (1, "again")], [(3, "c"), (4, None)], [(5, "e")]):
            await session.begin_attempt()
            try:
                await session.insert("people", make_people_batch(*rows))
            except RejectedRowError as error:
                rejected_columns.append(error.column)
                await session.end_attempt(keep=False)
            else:
                await session.end_attempt(keep=True)
        return rejected_columns

    rejected_columns = await run_in_session(database, use_session, autocommit=autocommit)
    assert rejected_columns == ["id", "name"] or (
        database.kind == "odbc" and len(rejected_columns) == 2
    )
    assert database.run_sql("SELECT id FROM people ORDER BY id") == [(1,), (5,)]


@pytest.mark.parametrize(
    "invalid_columns",
    [{"n": [-1]}, {"parent": [9]}, {"code": ["a"]}, {"code": ["b", "b"]}, {"n": [2**40]}],
)
async def test_constraint_violation_rejects_only_its_attempt(
    database, run_in_session, invalid_columns
):
    async def use_session(session):
        await session.execute(
            f"{CREATE_PEOPLE}; INSERT INTO people VALUES (1, 'a'); CREATE TABLE t (code TEXT UNIQUE, "
            "n INT CHECK (n BETWEEN 0 AND 9), parent INT REFERENCES people (id))"
        )
        await session.begin_attempt()
        await session.insert("people", make_people_batch((2, "b")))
        valid_columns = {"code": ["a", None, None], "n": [1, None, 2], "parent": [1, None, 2]}
        await session.insert("t", pa.record_batch(valid_columns))
        await session.end_attempt(keep=True)
        await session.begin_attempt()
        with pytest.raises(RejectedRowError):
            await session.insert("t", pa.record_batch(invalid_columns))
        await session.end_attempt(keep=False)

    await run_in_session(database, use_session)
    assert database.run_sql("SELECT count(*) FROM t") == [(3,)]


async def test_duckdb_rejects_rollback_of_attempt_with_writes(duckdb_database, run_in_session):
    async def use_session(session):
        await session.begin_attempt()
        await session.insert("people", make_people_batch((1, "a")))
        with pytest.raises(DatabaseError, match="autocommit: true"):
            await session.end_attempt(keep=False)

    duckdb_database.run_sql(CREATE_PEOPLE)
    with pytest.raises(Exception, match="aborted"):
        await run_in_session(duckdb_database, use_session)
    assert duckdb_database.run_sql("SELECT * FROM people") == []


async def test_cursor_raises_error_of_late_row(database, run_in_session, read_table):
    numbers = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 3000)"
    query = f"{numbers} SELECT abs(-9223372036854772808 - n) FROM r"
    with pytest.raises(DatabaseError, match=r"(?i)overflow|out of range"):
        await run_in_session(database, lambda session: read_table(session, query))


async def test_insert_outside_transaction_is_atomic(database, run_in_session):
    async def use_session(session):
        await session.execute(CREATE_PEOPLE)
        with pytest.raises(RejectedRowError):
            await session.insert(
                "people", make_people_batch(*((n % 2500, "x") for n in range(2501)))
            )
        await session.insert("people", make_people_batch((7, "y")))

    await run_in_session(database, use_session, autocommit=True)
    assert database.run_sql("SELECT * FROM people") == [(7, "y")]


async def test_create_table_rejects_nested_column_by_name(database, run_in_session):
    if database.kind == "duckdb":
        pytest.skip("DuckDB has list columns")
    with pytest.raises(DatabaseError, match="'tags', which has type list"):
        await run_in_session(
            database,
            lambda session: session.create_table("t", pa.schema({"tags": pa.list_(pa.int8())})),
        )
