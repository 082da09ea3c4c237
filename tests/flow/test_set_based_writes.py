"""Set-based writes have the same result as applying their rows one by one."""

import random
from contextlib import closing

import pytest

REDIRECT = """
    a: {read: {file: in.csv, columns: {id: int, code: int, qty: int, parent: int}}}
    save: {write: {connection: dw, table: t, autocommit: %s}, on_error: redirect}
    bad:
      input: save.errors
      write: {variable: out, columns: [error_line, error_column, error_reason]}
"""
DIMENSION = """
    a: {read: {file: in.csv, columns: {part: int, city: string, day: date}}}
    dim:
      dimension: {connection: dw, table: dim, keys: [code, part], type1: name, type2: city,
                  from: since, to: till, effective: day}
      on_error: redirect
    bad: {input: dim.errors, write: {variable: out, columns: [error_line]}}
"""


@pytest.fixture(params=["sqlite", "postgres", "duckdb"])
def database(request):
    return request.getfixturevalue(f"{request.param}_database")


def write_csv(flow, header, rows):
    lines = [",".join("" if value is None else str(value) for value in row) for row in rows]
    flow.project_directory.write("in.csv", "\n".join([header, *lines]))


def insert_one_by_one(db, table, rows):
    """Return the driver's error message for each rejected row, by its line in the CSV file."""
    messages = {}
    with closing(db.connect()) as connection:
        for line, row in enumerate(rows, 2):
            values = ", ".join("NULL" if value is None else str(value) for value in row)
            try:
                connection.execute(f"INSERT INTO {table} VALUES ({values})")
            except Exception as error:
                messages[line] = str(error)
    return messages


@pytest.mark.parametrize("seed", range(3))
async def test_write_rejects_the_rows_that_single_inserts_reject(flow, db, seed):
    rng = random.Random(seed)
    definition = (
        "(id INT PRIMARY KEY NOT NULL, code INT UNIQUE, qty SMALLINT NOT NULL CHECK (qty > 0), "
        "parent INT REFERENCES parents (id))"
    )
    db.run_sql("CREATE TABLE parents (id INT PRIMARY KEY)")
    db.run_sql("INSERT INTO parents VALUES (1), (2)")
    db.run_sql(f"CREATE TABLE t {definition}")
    db.run_sql("INSERT INTO t VALUES (1, 1, 1, 1), (2, NULL, 1, NULL)")
    parents = [1, 2, None] * 5 + [3] * (db.kind != "sqlite")  # sqlite3 enforces none by default
    rows = [
        (
            rng.randrange(80),
            rng.choice([None, rng.randrange(40)]),
            rng.choice([1] * 12 + [0, None]),
            rng.choice(parents),
        )
        for _ in range(80)
    ]
    expected_messages = insert_one_by_one(db, "t", rows)
    expected_rows = db.run_sql("SELECT * FROM t ORDER BY id")
    db.run_sql("DELETE FROM t WHERE id NOT IN (1, 2)")
    write_csv(flow, "id,code,qty,parent", rows)

    errors = await flow.run(REDIRECT % (seed == 2))

    assert [line for line, _, _ in errors] == list(expected_messages)
    assert db.run_sql("SELECT * FROM t ORDER BY id") == expected_rows
    if db.kind != "duckdb":  # which is checked beforehand, with other messages
        for line, _, message in errors:
            assert message.startswith(expected_messages[line].splitlines()[0])


async def test_write_redirects_value_errors_among_constraint_violations(flow, db):
    db.run_sql("CREATE TABLE t (id INT PRIMARY KEY, code INT, qty INT, parent UUID)")
    rows = [(index // 2, 1, 1, None) for index in range(40)]
    rows[10] = (5, 1, 1, "1e999")
    write_csv(flow, "id,code,qty,parent", rows)
    errors = await flow.run(REDIRECT.replace(", parent: int", ", parent: string") % False)
    assert [line - 2 for line, _, _ in errors] == sorted({*range(1, 40, 2), 10} - {11})
    assert db.run_sql("SELECT count(*) FROM t") == [(20,)]


@pytest.mark.parametrize("action", ["ABORT", "FAIL"])
async def test_write_undoes_a_row_that_a_sqlite_trigger_rejects(flow, sqlite_database, action):
    flow.url = sqlite_database.url
    sqlite_database.run_sql("CREATE TABLE t (id INT, code INT, qty INT, parent INT)")
    sqlite_database.run_sql(
        "CREATE TRIGGER odd AFTER INSERT ON t WHEN new.id % 2 "
        f"BEGIN SELECT RAISE({action}, 'odd id'); END"
    )
    write_csv(flow, "id,code,qty,parent", [(index, 1, 1, 1) for index in range(10)])
    assert await flow.run(REDIRECT % False) == [(line, None, "odd id") for line in (3, 5, 7, 9, 11)]
    assert sqlite_database.run_sql("SELECT id FROM t") == [(0,), (2,), (4,), (6,), (8,)]


def apply_to_member(versions, rows):
    """Apply `rows` of (line, name, city, day) to `versions` of [name, city, since, till].

    Return the lines that contradict history.
    """
    rejected_days = set()
    for day, (_, name, city, _) in sorted({row[3]: row for row in rows}.items()):
        latest = versions[-1] if versions else None
        if latest and day < (latest[3] or latest[2]):
            earlier = [version for version in versions if version[2] <= day] or versions[:1]
            if earlier[-1][1] != city:
                rejected_days.add(day)
            continue
        if not latest or latest[3]:
            versions.append([name, city, day, None])
        elif day == latest[2]:
            latest[1] = city
        elif city != latest[1]:
            latest[3] = day
            versions.append([name, city, day, None])
        for version in versions:
            version[0] = name
    return [line for line, _, _, day in rows if day in rejected_days]


@pytest.mark.parametrize("seed", range(2))
async def test_dimension_matches_applying_each_member_in_order(flow, db, seed):
    rng = random.Random(seed)
    db.run_sql(
        "CREATE TABLE dim (code TEXT, part INT, name TEXT, city TEXT, since DATE, till DATE)"
    )
    db.run_sql("INSERT INTO dim VALUES ('a', 0, 'x', 'Oslo', '2020-01-02', '2020-01-05')")
    history = {("a", 0): [["x", "Oslo", "2020-01-02", "2020-01-05"]]}
    for row_count in (60, 3, 90):
        rows = [
            (
                rng.choice("abcdef"),
                rng.randrange(5),
                rng.choice(["x", "y", None]),
                rng.choice(["Oslo", "Riga", None]),
                f"2020-01-0{rng.randint(1, 9)}",
            )
            for _ in range(row_count)
        ]
        expected_lines = []
        for key in {row[:2] for row in rows}:
            member_rows = [(line, *row[2:]) for line, row in enumerate(rows, 2) if row[:2] == key]
            expected_lines += apply_to_member(history.setdefault(key, []), member_rows)
        write_csv(flow, "code,part,name,city,day", rows)

        assert await flow.run(DIMENSION) == [(line,) for line in sorted(expected_lines)]

        stored = db.run_sql(
            "SELECT code, part, name, city, CAST(since AS TEXT), CAST(till AS TEXT) FROM dim "
            "ORDER BY code, part, since"
        )
        assert stored == [(*key, *version) for key in sorted(history) for version in history[key]]


async def test_write_redirects_trigger_errors_among_postgres_duplicates(flow, postgres_database):
    flow.url = postgres_database.url
    postgres_database.run_sql("""
        CREATE TABLE t (id SERIAL PRIMARY KEY, code INT, qty INT, parent INT, message TEXT);
        CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN RAISE 'bad qty' USING HINT = 'use 1', COLUMN = 'qty'; END $$;
        CREATE TRIGGER reject AFTER INSERT ON t FOR EACH ROW WHEN (new.qty = 0)
            EXECUTE FUNCTION reject()
    """)
    rows = [(index, 1, 1, 1) for index in range(1, 31)]
    rows[9] = (99, 1, 0, 1)
    rows[19] = (3, 1, 1, 1)
    write_csv(flow, "id,code,qty,parent", rows)
    duplicate = (
        'duplicate key value violates unique constraint "t_pkey"; Key (id)=(3) already exists'
    )
    assert await flow.run(REDIRECT % False) == [
        (11, "qty", "bad qty; use 1"),
        (21, "id", duplicate),
    ]
    assert postgres_database.run_sql("SELECT count(*), nextval('t_id_seq') FROM t") == [(28, 31)]


@pytest.mark.parametrize(
    ("constraint", "first_rows", "error_lines"),
    [
        ("", [(900, 0), (2, None)], []),
        ("", [(1, 5), (1, 7), (None, 8)], []),
        ("CHECK (qty != 7)", [(900, 7), (1, 7)], [3]),
        ("CHECK (qty != 7)", [(1, 7), (1, 8)], [2]),
        ("UNIQUE", [(1, -2), (2, -1)], [2, 3]),
    ],
)
async def test_sql_step_updates_a_large_batch_as_if_row_by_row(
    flow, db, constraint, first_rows, error_lines
):
    db.run_sql(f"CREATE TABLE t (id INT, qty INT {constraint})")
    quantities = {index: -index for index in range(1, 300)}
    db.run_sql(f"INSERT INTO t VALUES {', '.join(map(str, quantities.items()))}")
    rows = first_rows + [(index, index + 10) for index in range(3, 300)]
    write_csv(flow, "id,qty", rows)
    errors = await flow.run("""
        a: {read: {file: in.csv, columns: {id: int, qty: int}}}
        save:
          sql: {connection: dw, query: 'update T set "qty"=? where ID = ?', parameters: [qty, id],
                autocommit: true}
          on_error: redirect
        bad: {input: save.errors, write: {variable: out, columns: [error_line]}}
    """)
    assert errors == [(line,) for line in error_lines]
    for line, (key, quantity) in enumerate(rows, 2):
        if key in quantities and line not in error_lines:
            quantities[key] = quantity
    assert dict(db.run_sql("SELECT * FROM t")) == quantities
