"""The pipeline reader: component types, omitted components and blockers."""

import subprocess
import sys

import pytest
import yaml

from support.pipelines import RunnablePipeline, build_excel_manager, build_flat_file_manager


@pytest.mark.parametrize(
    "class_ids",
    [
        {
            "OLEDBSource": "DTSAdapter.OLEDBSource.3",
            "DerivedColumn": "DTSTransform.DerivedColumn.3",
        },
        {
            "OLEDBSource": "{165a526d-d5de-47ff-96a6-f8274c19826b}",
            "RowCount": "{00000000-0000-0000-0000-000000000001}",
        },
    ],
)
async def test_pipeline_reads_component_and_column_ids_of_older_releases(ssis, class_ids):
    flow = RunnablePipeline(ssis, class_ids=class_ids)
    output = flow.add_derived_column(flow.add_rows_source(["a i4"], (1,)), {"b i4": "{a} + 1"})
    counter = flow.add(
        "RowCount", {"VariableName": "User::n"}, contactInfo="Zeilenanzahl;Microsoft Corporation"
    )
    flow.add_recordset(counter.add_input(output).add_output("Output", synchronous=True))
    numbered = (
        flow.build_package()
        .replace(output["a"], "#17")
        .replace(f'"{output.lineages["a"]}"', '"17"')
    )
    variables = (await ssis.expect_success(numbered)).variables
    assert (variables["out"], variables["n"]) == ([{"a": 1, "b": 2}], 1)


async def test_unused_components_are_omitted(ssis):
    flow = RunnablePipeline(ssis)
    flow.add_sort(flow.add_query_source("SELECT a FROM no_such_table", ["a i4"]), {"a": 1})
    first, second = flow.add_multicast(flow.add_rows_source(["a i4"], (0,)))
    flow.add_derived_column(first, {"b i4": "1 / {a}"})
    flow.add_table_destination(flow.add_rows_source(["note wstr 9"], ("a",)), "notes")
    flow.paths.pop()
    assert await flow.run(second) == [(0,)]
    assert sum("is left out" in warning for warning in ssis.warnings) == 5


async def test_columns_may_have_reserved_names(ssis):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", "h\n1,2,3,x\n")
    rows = flow.add_flat_file_source(["expr i4", "a[1] i4", "error_line i4", "on_error wstr 1"])
    flow.add_data_conversion(
        flow.add_derived_column(
            rows, replaced={"expr": rows["a[1]"].replace("{", "{{").replace("}", "}}")}
        ),
        {"n i4": "on_error"},
        error="redirect",
    )
    assert await flow.run(flow.errors, "expr", "error_line") == [(2, 3)]


def add_default_source(flow):
    return flow.add_rows_source(["a wstr 9"], ("x",))


def add_excel_component(flow, kind, file, **settings):
    flow.managers.append(build_excel_manager(file))
    if kind == "ExcelSource":
        return flow.add_recordset(flow.add_source(kind, ["a r8"], settings, file))
    return flow.add_destination(kind, add_default_source(flow), settings, file)


def add_stale_column(flow):
    rows = add_default_source(flow)
    rows.lineages["a"] += "?"
    flow.add_recordset(rows)


def add_mixed_delimiters(flow):
    flow.managers.append(build_flat_file_manager("in.csv", "abc").replace("_x002C_", "_x003B_", 1))
    flow.add_recordset(flow.add_source("FlatFileSource", ["a i4"], {}, "in.csv"))


@pytest.mark.parametrize(
    ("build", "blocker"),
    [
        (
            lambda flow: flow.add_recordset(
                flow.add_transform_outputs(
                    flow.add("FuzzyLookup").add_input(add_default_source(flow))
                )
            ),
            "unsupported component FuzzyLookup",
        ),
        (
            lambda flow: flow.add_table_destination(
                add_default_source(flow), "t", settings={"Novel": 1}
            ),
            "unsupported property Novel",
        ),
        (
            lambda flow: flow.add_table_destination(add_default_source(flow), "t", mode=9),
            "unsupported value of AccessMode",
        ),
        (
            lambda flow: flow.add_table_destination(
                add_default_source(flow), "t", 2, {"SqlCommand": "EXEC p"}
            ),
            "destination that is not one table",
        ),
        (
            lambda flow: flow.add_recordset(
                flow.add_query_source("SELECT 1 AS a", ["a i4"], novel="1")
            ),
            "unknown attribute component.novel",
        ),
        (
            lambda flow: flow.add_recordset(flow.add_query_source("SELECT 1 AS a", ["a variant"])),
            "unsupported column type",
        ),
        (
            lambda flow: flow.add_recordset(
                flow.add_query_source("SELECT 1 AS a", ["a i4"], connection="gone")
            ),
            "missing connection manager",
        ),
        (
            lambda flow: flow.add_recordset(
                flow.add_sort(add_default_source(flow), {"a": 1}, {"a": 4})
            ),
            "unsupported comparison flags",
        ),
        (
            lambda flow: flow.add_recordset(
                flow.add_derived_column(add_default_source(flow), {"b i4": "1 +"})
            ),
            "fault in an expression",
        ),
        (
            lambda flow: flow.add_recordset(flow.add_flat_file_source(["a i4"], CodePage=12345)),
            "unsupported code page",
        ),
        (
            lambda flow: flow.add_recordset(flow.add_flat_file_source(["a i4"], Novel=1)),
            "unknown attribute ConnectionManager.Novel",
        ),
        (
            lambda flow: flow.add_recordset(
                flow.add_flat_file_source(
                    ["a i4"], expressions={"Format": "@[System::PackageName]"}
                )
            ),
            "unsupported expression on Format",
        ),
        (
            lambda flow: add_excel_component(flow, "ExcelDestination", "o.xls", OpenRowset="S$"),
            "Excel destination that is not .xlsx",
        ),
        (
            lambda flow: add_excel_component(
                flow, "ExcelSource", "i.xls", AccessMode=2, SqlCommand="SELECT SUM(a) FROM [S$]"
            ),
            "unsupported query",
        ),
        (add_stale_column, "needs a column that its input lacks"),
        (add_mixed_delimiters, "more than one column delimiter"),
    ],
)
async def test_pipeline_reports_one_blocker_per_cause(ssis, build, blocker):
    build(flow := RunnablePipeline(ssis))
    [message] = await flow.find_blockers()
    assert blocker in message


async def test_unused_property_expression_is_blocker(ssis):
    flow = RunnablePipeline(ssis)
    flow.add_recordset(flow.add_derived_column(add_default_source(flow), {"b i4": "1"}))
    name = "[DerivedColumn 2].[Output].[b].[FriendlyExpression]"
    assert await flow.find_blockers(expressions={name: '"2"'}) == [
        f"unsupported expression on {name}"
    ]


def test_steps_have_component_names_and_omit_defaults(ssis):
    flow = RunnablePipeline(ssis)
    rows = flow.add_query_source(
        "SELECT * FROM orders", ["id i8", "city wstr 20"], name="Orders v1.2"
    )
    flow.add_table_destination(
        flow.add_derived_column(flow.add_multicast(rows)[0], replaced={"city": "[UPPER]({city})"}),
        "t",
        mode=0,
    )
    converted = ssis.convert(ssis.write("Main.dtsx", flow.build_package()))
    assert yaml.safe_load((converted / "packages" / "Main.yaml").read_text())["tasks"]["Flow"][
        "flow"
    ] == yaml.safe_load("""
        Orders v1_2:
          read: {connection: dw, query: SELECT * FROM orders, lenient: true, columns: {id: int, city: string(20)}}
        DerivedColumn 2: {derive: {city: {expr: UPPER(city), type: string(20), lenient: true}}}
        OLEDBDestination 3: {write: {connection: dw, table: "[dbo].[t]", lenient: true, columns: [id, city]}}
    """)


def test_pipeline_reader_does_not_import_arrow():
    code = "import sys, packtrain_ssis.data_flow.pipeline; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
