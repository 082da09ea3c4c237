"""Components that read or write a database."""

import pytest

from support import dtsx
from support.pipelines import RunnablePipeline, build_cache_manager, get_dispositions

REFERENCE = ["code wstr 9", "n i4"]


@pytest.fixture
def flow(ssis):
    ssis.run_sql("CREATE TABLE ref (code TEXT, n INT)")
    ssis.run_sql("INSERT INTO ref VALUES ('Ab', 1), ('Ab', 2), (NULL, 3)")
    return RunnablePipeline(ssis)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("OLEDBSource", {"AccessMode": 0, "OpenRowset": "[dbo].[ref]", "SqlCommand": "stale"}),
        ("OLEDBSource", {"AccessMode": 1, "OpenRowsetVariable": "User::table"}),
        ("OLEDBSource", {"AccessMode": 3, "SqlCommandVariable": "User::query"}),
        (
            "OLEDBSource",
            {
                "AccessMode": 2,
                "SqlCommand": "SELECT * FROM ref WHERE n > ? AND 'dbo.ref' = ?",
                "ParameterMapping": f'"Parameter1:Input",{dtsx.make_guid("table")};"Parameter0:Input",{dtsx.make_guid("n")};',
            },
        ),
        (
            "ManagedComponentHost",
            {
                "UserComponentTypeName": "Microsoft.DataReaderSourceAdapter",
                "AccessMode": 0,
                "TableOrViewName": '"dbo"."ref"',
            },
        ),
        ("SSISODBCSrc", {"AccessMode": 1, "SqlCommand": "SELECT n FROM ref", "FetchMethod": 1}),
    ],
)
async def test_sources_bind_their_columns_by_name(flow, kind, settings):
    rows = flow.add_source(kind, ["n i2"], settings)
    assert await flow.run(rows, variables={"table": "dbo.ref", "query": "SELECT * FROM ref"}) == [
        (1,),
        (2,),
        (3,),
    ]


async def test_expression_sets_a_property_of_a_component(flow):
    rows = flow.add_query_source("stale", ["n i4"], name="Source")
    computed = {
        "[Source].[SqlCommand]": '"SELECT 7 AS n"',
        "[Source].[CommandTimeout]": "5",
        "DefaultBufferSize": "9",
    }
    assert await flow.run(rows, expressions=computed) == [(7,)]


async def test_source_redirects_truncated_values(flow):
    rows = flow.add_query_source(
        "SELECT * FROM ref",
        ["n i4", "code wstr 1"],
        dispositions={"*": get_dispositions("fail", "redirect")},
    )
    flow.add_recordset(flow.errors, "n", "ErrorColumn", variable="other")
    assert await flow.run(rows) == [(3, None)]
    assert flow.get_rows("other") == [(1, 2), (2, 2)]


@pytest.mark.parametrize(
    ("mode", "settings", "stored"),
    [
        (3, {}, [(1, "none"), (2, "b")]),
        (3, {"FastLoadKeepNulls": True, "FastLoadKeepIdentity": True}, [(7, None), (8, "b")]),
        (0, {}, [(7, None), (8, "b")]),
        (2, {"SqlCommand": "SELECT id, name FROM dbo.t"}, [(7, None), (8, "b")]),
    ],
)
async def test_fast_load_uses_table_defaults_and_identities(flow, ssis, mode, settings, stored):
    ssis.run_sql("CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT DEFAULT 'none')")
    flow.add_table_destination(
        flow.add_rows_source(["id i4", "name wstr 9"], (7, None), (8, "b")), "t", mode, settings
    )
    await flow.run()
    assert ssis.run_sql("SELECT * FROM t") == stored


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("OLEDBDestination", {"AccessMode": 4, "OpenRowsetVariable": "User::table"}),
        (
            "ManagedComponentHost",
            {"UserComponentTypeName": "Microsoft.ADONETDestination", "TableOrViewName": '"t"'},
        ),
        ("SSISODBCDst", {"TableName": '"dbo"."t"', "InsertMethod": 1}),
        ("SQLServerDestination", {"BulkInsertTableName": "[t]", "BulkInsertFirstRow": -1}),
    ],
)
async def test_destinations_convert_to_the_types_of_their_table(flow, ssis, kind, settings):
    ssis.run_sql("CREATE TABLE t (price DECIMAL(5,1), day DATE)")
    rows = flow.add_rows_source(["p numeric 5 2", "d wstr 20"], (1.29, "1/2/2027 10:00"))
    flow.add_destination(
        kind,
        rows,
        settings,
        columns={"price": "p", "day": "d"},
        externals=["day dbDate", "price numeric 5 1"],
    )
    await flow.run(variables={"table": "t"})
    assert ssis.run_sql("SELECT * FROM t") == [(1.2, "2027-01-02")]


@pytest.mark.parametrize(
    ("error", "rejected"), [("redirect", [(None, -1071607685, 1)]), ("ignore", [])]
)
async def test_destination_redirects_or_drops_rejected_row(flow, ssis, error, rejected):
    flow.add_table_destination(
        flow.add_rows_source(["note wstr 9"], ("a",), (None,), ("c",)), "notes", error=error
    )
    assert await flow.run(flow.errors) == rejected
    assert ssis.notes == ["a", "c"]


async def test_flow_failure_rolls_back_all_rows(flow, ssis):
    flow.add_table_destination(flow.add_rows_source(["note wstr 9"], ("a",), (None,)), "notes")
    assert "NOT NULL" in await flow.expect_failure()
    assert ssis.notes == []


async def test_flow_can_write_to_two_databases(flow, ssis):
    ssis.run_sql("CREATE TABLE notes (note TEXT)", database="other.db")
    flow.managers.append(dtsx.build_database_manager("second"))
    first, second = flow.add_multicast(flow.add_rows_source(["note wstr 9"], ("a",)))
    flow.add_table_destination(first, "notes")
    flow.add_table_destination(second, "notes", connection="second")
    await ssis.expect_success(
        flow.build_package(),
        connections={"dw": ssis.url, "second": f"sqlite:///{ssis / 'other.db'}"},
    )
    assert (ssis.notes, ssis.run_sql("SELECT * FROM notes", database="other.db")) == (
        ["a"],
        [("a",)],
    )
    assert any("two connections" in warning for warning in ssis.warnings)


def add_codes_source(flow):
    return flow.add_rows_source(["code wstr 9"], ("Ab",), ("ab ",), (None,))


@pytest.mark.parametrize(
    ("cache_type", "expected"), [(0, [1, None, 3]), (1, [1, 1, None]), (2, [1, 1, None])]
)
async def test_lookup_compares_exactly_only_with_full_cache(flow, cache_type, expected):
    statement = "select * from (select * from [dbo].[ref]) [refTable]\nwhere [refTable].[code] = ?"
    matches, _ = flow.add_lookup(
        add_codes_source(flow),
        {"code": "code"},
        {"n i4": "n"},
        REFERENCE,
        error="ignore",
        CacheType=cache_type,
        SqlCommandParam=statement,
    )
    assert await flow.run(matches, "n") == [(n,) for n in expected]


@pytest.mark.parametrize(
    ("options", "misses", "errors"),
    [
        ({"NoMatchBehavior": 1}, [("ab ",)], []),
        ({"error": "redirect"}, [], [("ab ", -1071607778, 0)]),
    ],
)
async def test_lookup_routes_miss_to_no_match_or_error_output(flow, options, misses, errors):
    _, missed = flow.add_lookup(
        add_codes_source(flow), {"code": "code"}, {"n i4": "n"}, REFERENCE, **options
    )
    flow.add_recordset(flow.errors, variable="other")
    assert (await flow.run(missed), flow.get_rows("other")) == (misses, errors)


async def test_lookup_miss_fails_by_default(flow):
    matches, _ = flow.add_lookup(add_codes_source(flow), {"code": "code"}, {}, REFERENCE)
    assert "has no row for code = 'ab '" in await flow.expect_failure(matches)


async def test_lookup_runs_custom_statement_per_row(flow):
    rows = flow.add_rows_source(["least i4"], (1,), (5,), (1,))
    statement = "select * from (select * from dbo.ref) refTable where refTable.n > ? order by n"
    settings = {"CacheType": 2, "SqlCommandParam": statement, "ParameterMap": f"{rows['least']};"}
    matches, _ = flow.add_lookup(
        rows, {"least": "n"}, {"n i4": "n"}, REFERENCE, error="ignore", **settings
    )
    assert await flow.run(matches) == [(1, 2), (5, None), (1, 2)]


async def test_lookup_without_cache_reads_rows_inserted_upstream(flow):
    rows = flow.add_rows_source(["code wstr 9"], ("new",))
    rows = flow.add_command(rows, "INSERT INTO ref (code, n) VALUES (?, 9)", {"code": "wstr 9"})
    statement = "select * from (select * from [dbo].[ref]) [refTable] where [refTable].[code] = ?"
    settings = {"CacheType": 2, "SqlCommandParam": statement, "ParameterMap": f"{rows['code']};"}
    matches, _ = flow.add_lookup(rows, {"code": "code"}, {"n i4": "n"}, REFERENCE, **settings)
    assert await flow.run(matches) == [("new", 9)]


async def test_lookup_of_same_column_twice_gives_two_lineages(flow):
    rows = flow.add_rows_source(["code wstr 9", "n i4"], ("Ab", 50))
    matches, _ = flow.add_lookup(
        rows, {"code": "code"}, {"n i4": "n", "N wstr 2": "code"}, ["code wstr 2", "n i4"]
    )
    assert await flow.run(
        flow.add_derived_column(matches, {"sum i4": "{n} + {n'}"}), "sum", "N"
    ) == [(51, "Ab")]


@pytest.mark.parametrize("manager", [{}, {"path": "C:\\people.caw", "UseFile": "True"}])
async def test_cache_transform_fills_cache_for_another_flow(flow, ssis, manager):
    filling = RunnablePipeline(ssis, "Fill")
    mapped = [(name, {"CacheColumnName": name}, {}) for name in ("id", "label")]
    rows = filling.add_rows_source(["id i4", "label wstr 20"], (1, "one"), (2, "two"))
    filling.add("Cache", {"TreatDuplicateKeysAsError": True}, "people").add_input(rows, mapped)
    matches, _ = flow.add_lookup(
        flow.add_rows_source(["n i4"], (2,)),
        {"n": "id"},
        {"label wstr 20": "label"},
        [],
        "people",
        ConnectionType=1,
    )
    flow.add_recordset(matches)
    managers = [dtsx.build_database_manager(), build_cache_manager("people", **manager)]
    package = dtsx.build_package(
        filling.build_task(),
        flow.build_task(),
        edges=dtsx.build_chain("Fill", "Flow"),
        managers=managers,
        variables={"out": None},
    )
    assert (await ssis.expect_success(package)).variables["out"] == [{"n": 2, "label": "two"}]


async def test_oledb_command_runs_per_row_and_forwards_it(flow, ssis):
    rows = flow.add_rows_source(["n i4", "code wstr 9"], (1, "x"), (3, None))
    updated = flow.add_command(
        rows, "UPDATE dbo.ref SET code = ? WHERE n = ?", {"code": "wstr 9", "n": "i4"}
    )
    noted = flow.add_command(
        updated, "INSERT INTO notes (note) VALUES (?)", {"code": "wstr 9"}, error="redirect"
    )
    flow.add_recordset(flow.errors, "n", variable="other")
    assert await flow.run(
        flow.add_command(noted, "INSERT INTO notes (note) VALUES ('each')", {})
    ) == [(1, "x")]
    assert (flow.get_rows("other"), ssis.notes) == ([(3,)], ["x", "each"])
    assert ssis.run_sql("SELECT code FROM ref") == [("x",), ("Ab",), (None,)]


async def test_oledb_command_omits_unmapped_return_value(flow, ssis):
    externals = [
        ("@RETURN_VALUE i4", {"DBParamInfoFlags": 2}),
        ("@code wstr 9", {"DBParamInfoFlags": 1}),
    ]
    command = flow.add("OLEDBCommand", {"SqlCommand": "EXEC ? = dbo.p ?"}, "dw")
    command.add_input(add_codes_source(flow), [("code", {}, {"to": "@code"})], externals)
    converted = ssis.convert(ssis.write("Main.dtsx", flow.build_package()))
    assert "EXEC dbo.p ?" in (converted / "packages" / "Main.yaml").read_text()


MEMBER = ["code wstr 9", "born dbDate", "name wstr 9", "rate numeric 5 2"]
OUTPUTS = ("unchanged", "new", "fixed", "changing", "historical", "inferred")


def add_dimension(flow, *rows, **settings):
    flow.directory.run_sql(
        "CREATE TABLE IF NOT EXISTS dim (code TEXT, born DATE, name TEXT, rate DECIMAL(5,2), ended DATE, guessed BIT)"
    )
    settings = {
        "SqlCommand": "SELECT [code], [born], [name], [rate], [ended], [guessed] FROM [dbo].[dim]",
        "CurrentRowWhere": "[ended] IS NULL",
        **settings,
    }
    roles = [
        (name, {"ColumnType": role}, {"to": name})
        for name, role in {"code": 1, "born": 4, "name": 2, "rate": 3}.items()
    ]
    component = flow.add("SCD", settings, "dw").add_input(
        flow.add_rows_source(MEMBER, *rows), roles, [*MEMBER, "ended dbDate"]
    )
    return {name: component.add_output(name, synchronous=True) for name in OUTPUTS}


@pytest.mark.parametrize("updates_history", [False, True])
async def test_dimension_routes_each_row_by_its_change(flow, ssis, updates_history):
    day = "2000-01-01"
    outputs = add_dimension(
        flow,
        *[
            ("A ", day, "n", 1),
            ("b", day, "N", 1),
            ("c", day, "n", 2),
            ("d", day, "x", 2),
            ("e", None, "x", 2),
        ],
        *[("f", None, "x", 2), ("g", day, "n", 1), ("h", day, None, 1)],
        FailOnFixedAttributeChange=False,
        EnableInferredMember=True,
        InferredMemberIndicator="guessed",
        UpdateChangingAttributeHistory=updates_history,
    )
    for code in "abcdefgh":
        ssis.run_sql(
            "INSERT INTO dim VALUES (?, ?, 'n', 1, ?, ?)",
            (code, day, day if code == "g" else None, code == "f"),
        )
    for name, output in outputs.items():
        flow.add_recordset(output, "code", variable=name)
    await flow.run(variables=dict.fromkeys(OUTPUTS))
    assert {name: "".join(code for (code,) in flow.get_rows(name)) for name in OUTPUTS} == {
        "unchanged": "A ",
        "new": "g",
        "fixed": "e",
        "changing": "bdh" if updates_history else "bh",
        "historical": "cd",
        "inferred": "f",
    }


async def test_dimension_wizard_flow_keeps_history_and_is_idempotent(ssis_project):
    flow, day = RunnablePipeline(ssis_project), "2000-01-01"
    outputs = add_dimension(flow, ("a", day, "new", 1), ("b", day, "n", 2.5), ("c", day, "n", 1))
    ssis_project.run_sql(
        "INSERT INTO dim (code, born, name, rate) VALUES ('a', ?, 'n', 1), ('b', ?, 'n', 1)",
        (day, day),
    )
    flow.add_command(
        outputs["changing"],
        "UPDATE [dbo].[dim] SET [name] = ? WHERE [code] = ?",
        {"name": "wstr 9", "code": "wstr 9"},
    )
    dated = flow.add_derived_column(
        outputs["historical"], {"ended dbTimeStamp": '(DT_DBTIMESTAMP)"2027-01-31 10:00"'}
    )
    expire = "UPDATE [dbo].[dim] SET [ended] = ? WHERE [code] = ? AND [ended] IS NULL"
    expired = flow.add_command(dated, expire, {"ended": "dbDate", "code": "wstr 9"})
    names = {spec.split()[0]: spec.split()[0] for spec in MEMBER}
    flow.add_table_destination(
        flow.add_union(MEMBER, (outputs["new"], names), (expired, names)), "dim", mode=0
    )
    for _ in range(2):
        await flow.run()
        assert ssis_project.run_sql("SELECT code, name, rate, ended FROM dim") == [
            ("a", "new", 1, None),
            ("b", "n", 1, "2027-01-31"),
            ("c", "n", 1, None),
            ("b", "n", 2.5, None),
        ]


@pytest.mark.parametrize(
    ("row", "settings", "failure"),
    [
        (("a", "2001-01-01", "n", 1), {}, "a fixed column has changed for code = 'a'"),
        ((None, "2000-01-01", "n", 1), {}, "a key cannot be NULL"),
        (
            ("z", "2000-01-01", "n", 1),
            {"FailOnLookupFailure": True},
            "there is no row for code = 'z'",
        ),
    ],
)
async def test_dimension_rejects_row(flow, ssis, row, settings, failure):
    outputs = add_dimension(flow, row, **settings)
    ssis.run_sql("INSERT INTO dim (code, born) VALUES ('a', '2000-01-01')")
    assert failure in await flow.expect_failure(outputs["unchanged"])


def test_trial_creates_tables_from_saved_metadata(ssis):
    flow = RunnablePipeline(ssis)
    rows = flow.add_source(
        "OLEDBSource",
        ["code wstr 9", "day dbDate"],
        {"AccessMode": 1, "OpenRowsetVariable": "User::table"},
    )
    matches, _ = flow.add_lookup(rows, {"code": "code"}, {"n i4": "n"}, REFERENCE)
    flow.add_table_destination(matches, "facts")
    ssis.write("Main.dtsx", flow.build_package({"table": "[dbo].[staged]"}))
    assert ssis.run_cli("ssis", "try", "Main.dtsx", "--database", "trial.db").returncode == 0
    listed = "SELECT t.name, group_concat(c.name) FROM sqlite_master t, pragma_table_info(t.name) c GROUP BY 1"
    assert {"facts": "code,day,n", "ref": "code,n", "staged": "code,day"}.items() <= dict(
        ssis.run_sql(listed, database="trial.db")
    ).items()
