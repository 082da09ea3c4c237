"""`runnable` is right both ways."""

import pytest

from packtrain_ssis.migration.assessment import assess
from support.dtsx import (
    add_namespace,
    build_chain,
    build_container,
    build_database_manager,
    build_element,
    build_expression_task,
    build_file_enumerator,
    build_foreach,
    build_handler,
    build_manager,
    build_note_task,
    build_package,
    build_package_task,
    build_project_parameters,
    build_script_task,
    build_sql_task,
    build_task,
    build_variable,
)  # fmt: skip
from support.pipelines import Pipeline

DELETE = build_task(
    "delete",
    "FileSystemTask",
    build_element(
        "FileSystemData",
        TaskOperationType="DeleteFile",
        TaskSourcePath="User::file",
        TaskIsSourceVariable="True",
    ),
)


async def assess_package(ssis, package_xml, dialect=None):
    [assessment] = [
        item async for item in assess([ssis.write("Main.dtsx", package_xml)], {}, dialect)
    ]
    return assessment.as_json()


@pytest.mark.parametrize(
    "package_xml",
    [
        build_package(build_expression_task("set", '@file = "a"'), DELETE, edges=build_chain("set", "delete"), variables={"file": ""}),
        build_package(variables=[build_variable("stale", expr="@[User::gone]"), build_variable("bad", expr="1 +")]),
        build_package(handlers=[build_handler("OnVariableValueChanged", build_script_task("never"))]),
        build_package(build_note_task("a", expressions={"BypassPrepare": "TRUE", "DelayValidation": "TRUE"})),
        build_package(build_note_task("a", "System::CreationName"), build_note_task("b", "System::CancelEvent")),
    ],
    ids=["a path set in mid-run", "stale variables", "idle handler", "harmless", "system"],
)  # fmt: skip
async def test_assess_reports_valid_package_as_runnable(ssis, package_xml):
    assert (await assess_package(ssis, package_xml))["blockers"] == []


@pytest.mark.parametrize(
    ("package_xml", "blocker"),
    [
        (
            build_package(build_note_task("a", "User::gone", DelayValidation="True")),
            "unknown variable",
        ),
        (
            build_package(
                build_note_task("a", "User::v"), variables=[build_variable("v", expr="1 +")]
            ),
            "expression",
        ),
        (
            build_package(
                build_expression_task("a", "@v = 1"),
                variables=[build_variable("v", 0, ReadOnly="True")],
            ),
            "read-only",
        ),
        (
            build_package(
                variables=[build_variable("v", RaiseChangedEvent="True")],
                handlers=[build_handler("OnVariableValueChanged", build_note_task("a"))],
            ),
            "OnVariableValueChanged",
        ),
    ],
    ids=["delayed", "read", "read-only", "raised"],
)
async def test_assess_reports_blocker_for_invalid_package(ssis, package_xml, blocker):
    assert blocker in (await assess_package(ssis, package_xml))["blockers"][0]


TRUSTED, LOGIN = "Integrated Security=SSPI", "User ID=etl"
REQUIRED = {"TransactionOption": 2}
TO_BOTH = build_note_task("a"), build_note_task("b", connection="other")


def build_two_database_package(login=TRUSTED, second="other", **more):
    text = f"Data Source=db.example.com;{login};Initial Catalog="
    return [
        build_manager("dw", "OLEDB", f"{text}dw"),
        build_manager("other", "OLEDB", text + second, **more),
    ]


def build_flow(last):
    pipeline = Pipeline()
    rows = pipeline.add_query_source("SELECT 1 AS n", ["n i4"])
    pipeline.add_table_destination(rows, "t") if last == "table" else pipeline.add_command(
        rows, "DELETE t", {}
    )
    return pipeline.build_task()


@pytest.mark.parametrize(
    "package_xml",
    [
        build_package(*TO_BOTH, managers=build_two_database_package(), **REQUIRED),
        build_package(build_container("both", *TO_BOTH, **REQUIRED), managers=build_two_database_package(LOGIN)),
        build_package(build_note_task("a", DelayValidation="True"), TO_BOTH[1], managers=build_two_database_package(LOGIN), **REQUIRED),
        build_package(*TO_BOTH, managers=build_two_database_package(expressions={"DelayValidation": "TRUE"}), **REQUIRED),
        build_package(*TO_BOTH, managers=[build_database_manager(), build_manager("other", "OLEDB", "Provider=OraOLEDB.Oracle.1")], **REQUIRED),
        build_package(build_flow("table"), TO_BOTH[1], managers=build_two_database_package(), **REQUIRED),
        build_package(build_flow("command"), TO_BOTH[1], managers=build_two_database_package(), **REQUIRED),
        build_package(build_note_task("a"), build_package_task("b", "Child.dtsx"), managers=build_two_database_package(), **REQUIRED),
        build_package(build_sql_task("0", "BEGIN TRAN"), *TO_BOTH, build_sql_task("z", "COMMIT"), edges=build_chain(*"0abz"), managers=build_two_database_package()),
    ],
    ids=["plain", "logins", "delayed", "delayed manager", "supplied", "destination", "command", "child", "by hand"],
)  # fmt: skip
async def test_assess_blocks_transaction_on_two_databases(ssis, package_xml):
    ssis.write("Child.dtsx", build_package(TO_BOTH[1], managers=build_two_database_package(LOGIN)))
    [blocker] = (await assess_package(ssis, package_xml))["blockers"]
    assert "a transaction writes to one database" in blocker
    assert "line " in blocker


@pytest.mark.parametrize(
    "package_xml",
    [
        build_package(*TO_BOTH, managers=build_two_database_package(LOGIN)),
        build_package(*TO_BOTH, managers=build_two_database_package(LOGIN, second="dw"), **REQUIRED),
        build_package(build_note_task("a", TransactionOption=0), TO_BOTH[1], managers=build_two_database_package(), **REQUIRED),
        build_package(build_note_task("a", Disabled="True"), TO_BOTH[1], managers=build_two_database_package(), **REQUIRED),
        build_package(TO_BOTH[1], handlers=[build_handler("OnError", build_note_task("a"))], managers=build_two_database_package(), **REQUIRED),
        build_package(build_note_task("a"), build_sql_task("b", "SELECT 1", connection="other"), managers=build_two_database_package(), **REQUIRED),
    ],
    ids=["no transaction", "two names", "outside it", "disabled", "after the rollback", "only read"],
)  # fmt: skip
async def test_assess_allows_two_connections_outside_one_transaction(ssis, package_xml):
    assert (await assess_package(ssis, package_xml))["blockers"] == []


async def test_assess_blocks_invalid_variable_dependent_connection(ssis):
    dw = build_database_manager(expressions={"ServerName": "@[User::v]"})
    package_xml = build_package(
        build_note_task("a"), managers=[dw], variables=[build_variable("v", expr="@[User::v]")]
    )
    assert "depends on itself" in (await assess_package(ssis, package_xml))["blockers"][0]
    assert "depends on itself" in await ssis.expect_failure(package_xml, connections={})


async def test_assess_allows_child_to_use_parent_variables(ssis):
    child = build_package(build_expression_task("count", "@[User::n] = @n + 1"))
    assert not (await assess_package(ssis, child))["runnable"]
    ssis.write(
        "Top.dtsx", build_package(build_package_task("call", "Main.dtsx"), variables={"n": 0})
    )
    assert (await assess_package(ssis, child))["runnable"]


async def test_assess_blocks_only_dependents_of_invalid_project_file(ssis):
    ssis.write("Sales.dtproj", "<Project")
    ssis.write("old.conmgr", add_namespace(build_database_manager("old"))[:-20])
    assert (await assess_package(ssis, build_package(build_note_task("a"))))["runnable"]
    blockers = (await assess_package(ssis, build_package(build_note_task("a", connection="old"))))[
        "blockers"
    ]
    assert "broken XML" in blockers[1]
    assert "old.conmgr" in blockers[1]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("OLEDB", "Provider=OraOLEDB.Oracle.1;Data Source=db.example.com"),
        ("ADO.NET:MySql.Data.MySqlClient.MySqlConnection, MySql.Data", "server=db.example.com"),
    ],
)
async def test_assess_requires_connection_string_for_third_party_provider(ssis, kind, text):
    package_xml = build_package(build_note_task("a"), managers=[build_manager("dw", kind, text)])
    assessment = await assess_package(ssis, package_xml)
    assert assessment["runnable"]
    assert assessment["supply"] == ["CM.dw.ConnectionString (SSIS_CM_DW_CONNECTIONSTRING)"]
    assert "SSIS_CM_DW_CONNECTIONSTRING" in await ssis.expect_failure(package_xml, connections={})
    await ssis.expect_success(package_xml)
    assert ssis.notes == ["a"]


async def test_assess_lists_migration_requirements(ssis):
    ssis.write(
        "Project.params", build_project_parameters(inbox=r"\\files\etl\in", other=r"E:\unused")
    )
    loops = [
        build_foreach("a", build_file_enumerator(r"D:\Data\in", "*.csv"), []),
        build_foreach(
            "b",
            build_file_enumerator(""),
            [],
            enumerator_expressions={"Directory": "@[$Project::inbox]"},
        ),
    ]
    variables = [build_variable("file", expr=r'"D:\\Data\\" + "a.txt"')]
    package_xml = build_package(
        *loops, build_sql_task("call", "EXEC etl.Load"), variables=variables
    )
    assessment = await assess_package(ssis, package_xml)
    assert (assessment["connections"], assessment["folders"]) == (
        ["dw"],
        [r"D:\Data", r"\\files\etl\in"],
    )
    assert assessment["runnable"]
    assert "EXEC etl.Load" in (await assess_package(ssis, package_xml, "postgresql"))["blockers"][0]


async def test_assess_suggests_misspelled_script_replacement(ssis):
    ssis.write("scripts.yaml", "Main/Script task: steps:run")
    [blocker] = (await assess_package(ssis, build_package(build_script_task("Script Task"))))[
        "blockers"
    ]
    assert "in scripts.yaml, which has 'Main/Script task'" in blocker


@pytest.mark.parametrize("is_set", [False, True])
async def test_assess_blocks_third_party_provider_with_variable_server(ssis, is_set):
    odbc = build_manager("dw", "ODBC", "Dsn=a", expressions={"ServerName": "@[User::name]"})
    variables = [
        build_variable("name", expr='"db" + @site'),
        build_variable("site"),
        build_variable("other"),
    ]
    tasks = [
        build_expression_task("set", f'@{"site" if is_set else "other"} = "b"'),
        build_note_task("a"),
    ]
    assessment = await assess_package(
        ssis, build_package(*tasks, managers=[odbc], variables=variables)
    )
    assert assessment["runnable"] is not is_set
