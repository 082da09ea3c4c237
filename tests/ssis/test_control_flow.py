import re

import pytest

from packtrain import DefinitionError
from support.dtsx import (
    build_chain,
    build_constraint,
    build_container,
    build_database_manager,
    build_element,
    build_expression_task,
    build_file_enumerator,
    build_foreach,
    build_gated_task,
    build_handler,
    build_note_task,
    build_package,
    build_parameter,
    build_project_parameters,
    build_sql_task,
    build_variable,
    make_guid,
)  # fmt: skip

FAILURE, COMPLETION = 1, 2
EXPRESSION, BOTH, EITHER = 1, 3, 4


@pytest.mark.parametrize(
    ("fails", "constraint", "runs"),
    [
        (False, {}, True),
        (True, {}, False),
        (True, {"Value": FAILURE}, True),
        (True, {"Value": COMPLETION}, True),
        (True, {"EvalOp": EXPRESSION, "Expression": "1 == 1"}, True),
        (False, {"EvalOp": EXPRESSION, "Expression": "1 == 2"}, False),
        (True, {"EvalOp": BOTH, "Expression": "1 == 1"}, False),
        (True, {"EvalOp": EITHER, "Expression": "1 == 1"}, True),
        (True, {"EvalOp": EITHER, "Expression": "1 == 2"}, False),
        (False, {"EvalOp": EITHER, "Expression": "1 == 2"}, True),
        (False, {"Expression": "left over ("}, True),
    ],
)
async def test_constraints(ssis, fails, constraint, runs):
    first = build_gated_task("first") if fails else build_container("first")
    result = await ssis.run(
        build_package(
            first,
            build_note_task("second"),
            edges=[build_constraint("first", "second", **constraint)],
        )
    )
    assert ssis.notes == ["second"] * runs
    assert result.status == ("failed" if fails else "succeeded")


async def test_constraint_without_logical_and_is_or(ssis_project):
    edges = [
        build_constraint("a", "c", LogicalAnd=None),
        build_constraint("b", "c", LogicalAnd=None),
    ]
    await ssis_project.run(
        build_package(
            build_container("a"), build_gated_task("b"), build_note_task("c"), edges=edges
        )
    )
    assert ssis_project.notes == ["c"]


async def test_disabled_task_succeeds_without_validation(ssis_project):
    unknown_task = build_container("odd", kind="Acme.Unknown, Acme", Disabled="True")
    unused = [
        build_database_manager(),
        build_element("DTS:ConnectionManager", ObjectName="queue", CreationName="MSMQ"),
    ]
    disabled_task = build_note_task("off", expressions={"Disable": "@[$Package::quiet]"})
    tasks = build_package(
        unknown_task,
        disabled_task,
        build_note_task("on"),
        edges=build_chain("odd", "off", "on"),
        managers=unused,
        parameters=[build_parameter("quiet", "")],
    )
    tasks = tasks.replace("@[$Package::quiet]", '@[$Package::quiet] == ""')
    await ssis_project.expect_success(tasks)
    assert ssis_project.notes == ["on"]


async def test_forced_results(ssis_project):
    edges = [
        build_constraint("bad", "after bad"),
        build_constraint("bad", "never", Value=FAILURE),
        build_constraint("good", "after good", Value=FAILURE),
    ]
    tasks = [
        build_gated_task("bad", ForceExecutionResult=0),
        build_note_task("good", ForceExecutionResult=1),
    ]
    await ssis_project.expect_failure(
        build_package(
            *tasks, *map(build_note_task, ["after bad", "never", "after good"]), edges=edges
        )
    )
    assert sorted(ssis_project.notes) == ["after bad", "after good", "good"]
    await ssis_project.expect_success(
        build_package(build_gated_task("bad"), ForceExecutionResult=0)
    )


async def test_variables_keep_their_types_and_scopes(ssis_project):
    variables = [
        build_variable("code", "007"),
        build_variable("flag", True),
        build_variable("day", "2/19/2024 6:56:52 PM", data_type=7),
        build_variable("rate", "0.10", data_type=14),
        build_variable("Audit::n", 1),
        build_variable("label", expr='@code + "/" + (DT_WSTR, 9)@n + "/" + @[$Project::site]'),
    ]
    ssis_project.write("Project.params", build_project_parameters(site="north"))
    inner = build_container(
        "inner", build_expression_task("shadow", '@code = "x"'), variables={"code": ""}
    )
    tasks = [
        inner,
        build_expression_task("add", "@[Audit::n] := @n + 1.9"),
        build_note_task("say", "User::label"),
    ]
    result = await ssis_project.expect_success(
        build_package(*tasks, variables=variables, edges=build_chain("inner", "add", "say"))
    )
    assert ssis_project.notes == ["007/3/north"]
    expected_names = [str(result.variables[name]) for name in ("flag", "day", "rate")]
    assert expected_names[:2] == ["True", "2024-02-19 18:56:52"]
    assert float(expected_names[2]) == 0.1


async def test_date_variable_formats_as_in_ssis(ssis_project):
    variables = [
        build_variable("day", "2/19/2024 6:56:52 PM", data_type=7),
        build_variable("both", expr='(DT_WSTR, 30)@day + "|" + (DT_WSTR, 30) @[System::StartTime]'),
    ]
    await ssis_project.expect_success(
        build_package(build_note_task("say", "User::both"), variables=variables)
    )
    assert re.fullmatch(
        r"2/19/2024 6:56:52 PM\|\d+/\d+/\d{4}( [\d:]+ [AP]M)?", ssis_project.notes[0]
    )


async def test_overrides_set_parameters_and_variables(ssis_project):
    ssis_project.write("Project.params", build_project_parameters(site="north"))
    variables = [
        build_variable("n", 0),
        build_variable("all", expr="@[$Project::site] + @[$Package::day] + (DT_WSTR, 9)@n"),
    ]
    tasks = build_package(
        build_note_task("say", "User::all"),
        variables=variables,
        parameters=[build_parameter("day")],
    )
    await ssis_project.expect_success(
        tasks, parameters={"site": "south", "day": "-mon-", "User::n": "4"}
    )
    assert ssis_project.notes == ["south-mon-4"]


async def test_for_loop(ssis_project):
    loop = build_container(
        "loop", build_note_task("say", "User::i"), kind="STOCK:FORLOOP",
        InitExpression="@i = 1", EvalExpression="@i <= 3", AssignExpression="@i = @i + 1",
    )  # fmt: skip
    await ssis_project.expect_success(build_package(loop, variables={"i": 0}))
    assert ssis_project.notes == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("spec", "name_format", "recurse", "expected_names"),
    [
        ("*.CSV", 0, 0, [r"c:\In\a.csv", r"c:\In\B.csv"]),
        ("*.*", 1, 0, ["a.csv", "B.csv", "book.xlsx", "plain"]),
        ("*.xls", 1, 0, ["book.xlsx"]),
        ("*.csv", 2, -1, ["a", "B", "c"]),
    ],
)
async def test_file_enumerator_matches_as_windows_does(
    ssis, spec, name_format, recurse, expected_names
):
    for name in ("a.csv", "B.csv", "book.xlsx", "plain", "old/c.csv"):
        ssis.write(f"in/{name}", "")
    loop = build_foreach(
        "each",
        build_file_enumerator("c:\\In\\", spec, name_format, recurse),
        ["User::file"],
        build_note_task("say", "User::file"),
    )
    await ssis.expect_success(build_package(loop, variables={"file": ""}))
    assert ssis.notes == expected_names


async def test_foreach_sets_outer_variable_and_resumes_at_failed_item(ssis_project):
    items = build_element("FEIEItems", *(
        build_element("FEIEItem", build_element("FEIEItemValue", Type=8, Value=name), build_element("FEIEItemValue", Type=3, Value=n))
        for n, name in enumerate("abc")
    ))  # fmt: skip
    edges = [
        build_constraint("start", "check", EvalOp=BOTH, Expression="@n == 1", LogicalAnd=None),
        build_constraint("check", "say", LogicalAnd=None),
    ]
    edges.append(
        build_constraint("start", "say", EvalOp=BOTH, Expression="@n != 1", LogicalAnd=None)
    )
    body = [
        build_container("start"),
        build_gated_task("check"),
        build_note_task("say", "User::both"),
    ]
    loop = build_foreach(
        "each", items, ["User::name", "User::n"], *body, edges=edges, MaxErrorCount=0
    )
    variables = [
        build_variable("name"),
        build_variable("n", 0),
        build_variable("both", expr="@name + (DT_WSTR, 9)@n"),
    ]
    await ssis_project.expect_failure(build_package(loop, variables=variables))
    assert ssis_project.notes == ["a0", "c2"]
    ssis_project.open_gate()
    result = await ssis_project.resume()
    assert (result.status, result.variables["name"]) == ("succeeded", "c")
    assert ssis_project.notes == ["a0", "c2", "open", "b1"]


async def test_ado_and_variable_enumerators(ssis_project):
    query = "SELECT 1 AS n, 'x' AS name UNION ALL SELECT 2, 'y'"
    fill = build_sql_task(
        "fill", query, results={0: "User::rows"}, data={"ResultType": "ResultSetType_Rowset"}
    )
    rows = build_element("FEEADO", EnumType="EnumerateRowsInFirstTable", VarName="User::rows")
    by_row = build_foreach(
        "rows", rows, ["User::n", "User::name"], build_note_task("name", "User::name")
    )
    by_item = build_foreach(
        "items",
        build_element("FEEFVE", VariableName="User::rows"),
        ["User::n"],
        build_note_task("n", "User::n"),
    )
    variables = {"rows": None, "n": 0, "name": ""}
    await ssis_project.expect_success(
        build_package(
            fill, by_row, by_item, variables=variables, edges=build_chain("fill", "rows", "items")
        )
    )
    assert ssis_project.notes == ["x", "y", "1", "2"]


async def test_variable_expression_overrides_loop_assignment(ssis):
    ssis.write("in/a.csv", "")
    loop = build_foreach(
        "each",
        build_file_enumerator("C:\\in"),
        ["User::file"],
        build_note_task("say", "User::file"),
    )
    await ssis.expect_success(
        build_package(loop, variables=[build_variable("file", expr='"fixed"')])
    )
    assert ssis.notes == ["fixed"]
    assert ssis.warnings == ["User::file has an expression, so setting it does nothing"]


async def test_handlers_see_the_source_and_can_stop_an_error(ssis_project):
    stop = build_handler(
        "OnError",
        build_note_task("who", "System::SourceName"),
        variables={"System::Propagate": False},
    )
    only_top = build_constraint(
        "start", "top", EvalOp=BOTH, Expression="@[System::SourceID] == @[System::PackageID]"
    )
    last_task = build_handler(
        "OnPostExecute",
        build_container("start"),
        build_note_task("top", "System::PackageName"),
        edges=[only_top],
    )
    tasks = build_package(
        build_gated_task("load [1]", handlers=[stop]),
        handlers=[last_task, build_handler("OnProgress")],
        ObjectName="Nightly",
    )
    await ssis_project.expect_success(tasks)
    assert ssis_project.notes == ["load [1]", "Nightly"]


async def test_system_variables(ssis_project):
    names = ["VersionBuild", "PackageID", "ServerExecutionID", "TaskName", "ExecutionInstanceGUID"]
    tasks = [build_note_task(name, f"System::{name}") for name in names]
    result = await ssis_project.expect_success(
        build_package(*tasks, edges=build_chain(*names), VersionBuild=12)
    )
    assert ssis_project.notes[:4] == ["12", make_guid("Package"), "0", "TaskName"]
    assert re.fullmatch(rf"\{{\w{{8}}(-\w{{4}}){{3}}-{result.id.upper()}\}}", ssis_project.notes[4])


async def test_transaction_rolls_back_only_enlisted_tasks(ssis_project):
    inside = build_container(
        "inside",
        build_note_task("a"),
        build_gated_task("b"),
        edges=build_chain("a", "b"),
        TransactionOption=2,
    )
    await ssis_project.expect_failure(
        build_package(build_note_task("first"), inside, edges=build_chain("first", "inside"))
    )
    assert ssis_project.notes == ["first"]
    ssis_project.open_gate()
    assert (await ssis_project.resume()).status == "succeeded"
    assert ssis_project.notes == ["first", "a", "open"]


def build_manual_transaction(*more_edges, a=None, commit=None):
    tasks = [
        build_sql_task("begin", "BEGIN TRANSACTION;"),
        a or build_note_task("a"),
        build_gated_task("b"),
        build_sql_task("commit", "COMMIT TRAN", **commit or {}),
        build_note_task("done"),
    ]
    tasks += [build_sql_task("undo", "-- all of it\nROLLBACK"), build_note_task("undone")]
    edges = [
        *build_chain("begin", "a", "b", "commit", "done"),
        build_constraint("undo", "undone"),
        *more_edges,
    ]
    edges += [build_constraint(name, "undo", Value=FAILURE, LogicalAnd=None) for name in "ab"]
    return build_package(
        *tasks,
        edges=edges,
        managers=[build_database_manager(Retain="True"), build_database_manager("other")],
    )


async def test_manual_transaction_loses_no_rows_on_resume(ssis_project):
    await ssis_project.expect_failure(build_manual_transaction())
    assert ssis_project.notes == ["undone"]
    ssis_project.open_gate()
    assert (await ssis_project.resume()).status == "succeeded"
    assert ssis_project.notes == ["undone", "a", "open", "done"]


async def test_manual_transaction_rejects_conditional_commit(ssis):
    with pytest.raises(DefinitionError, match="transaction across tasks: 'commit' depends on more"):
        await ssis.run(
            build_manual_transaction(
                build_constraint("a", "commit", EvalOp=BOTH, Expression="1 == 1")
            )
        )


@pytest.mark.parametrize(
    "inner_task",
    [build_note_task("a", TransactionOption=0), build_container("a", build_note_task("inner", TransactionOption=0), TransactionOption=0)],
    ids=["task", "container"],
)  # fmt: skip
async def test_manual_transaction_includes_not_supported_tasks(ssis, inner_task):
    await ssis.expect_failure(build_manual_transaction(a=inner_task))
    assert ssis.notes == ["undone"]


@pytest.mark.parametrize(
    ("commit", "expected_error"),
    [
        ({"expressions": {"Disable": "1 == 1"}}, "an expression that can disable it"),
        (
            {"handlers": [build_handler("OnPostExecute", build_note_task("told"))]},
            "has an event handler",
        ),
        ({"connection": "other"}, "is on another connection"),
    ],
)
async def test_manual_transaction_rejects_commit_with_extra_settings(ssis, commit, expected_error):
    with pytest.raises(DefinitionError, match=f"'commit' .*{expected_error}"):
        await ssis.run(build_manual_transaction(commit=commit))


async def test_retained_connection_keeps_its_temporary_tables(ssis_project):
    tasks = [
        build_sql_task("make", "CREATE TABLE #work (n INT)"),
        build_sql_task("a", "INSERT INTO #work VALUES (1)"),
    ]
    tasks += [
        build_sql_task("b", "INSERT INTO #work VALUES (2)"),
        build_sql_task("sum", "SELECT SUM(n) FROM #work", results={0: "User::n"}),
    ]
    edges = [*build_chain("make", "a", "sum"), *build_chain("make", "b", "sum")]
    result = await ssis_project.expect_success(
        build_package(
            *tasks,
            edges=edges,
            variables={"n": 0},
            managers=[build_database_manager(Retain="True")],
        )
    )
    assert result.variables["n"] == 3


async def test_checkpoint_makes_the_next_run_resume(ssis_project):
    settings = {
        "CheckpointFileName": r"C:\load.chk",
        "CheckpointUsage": 1,
        "SaveCheckpoints": "True",
    }
    tasks = build_package(
        build_note_task("a"),
        build_gated_task("b", FailPackageOnFailure="True"),
        edges=build_chain("a", "b"),
        **settings,
    )
    await ssis_project.expect_failure(tasks)
    assert (ssis_project / "load.chk").exists()
    ssis_project.open_gate()
    await ssis_project.expect_success(tasks)
    assert ssis_project.notes == ["a", "open"]
    assert not (ssis_project / "load.chk").exists()


async def test_delay_validation_skips_initial_validation(ssis):
    def build_dividing_task(**delay):
        delayed_task = build_note_task(
            "say",
            expressions={
                "SqlStatementSource": '"INSERT INTO notes VALUES (" + (DT_WSTR, 9)(6 / @n) + ")"'
            },
            **delay,
        )
        return build_package(
            build_expression_task("set", "@n = 2"),
            delayed_task,
            edges=build_chain("set", "say"),
            variables={"n": 0},
        )

    assert "division by zero" in await ssis.expect_failure(build_dividing_task())
    await ssis.expect_success(build_dividing_task(DelayValidation="True"))
    assert ssis.notes == ["3"]


async def test_assignment_casts_to_target_type(ssis_project):
    variables = [
        build_variable("on", 1),
        build_variable("n", 0, expr="7 / 2.0"),
        build_variable("x", "1,5", data_type=5),
    ]
    tasks = [
        build_note_task("off", expressions={"Disable": "@on"}),
        build_note_task("n", "User::n"),
        build_note_task("x", "User::x"),
    ]
    await ssis_project.expect_success(
        build_package(*tasks, edges=build_chain("off", "n", "x"), variables=variables)
    )
    assert ssis_project.notes == ["4", "1.5"]


async def test_forced_success_does_not_halt_run(ssis):
    first = build_gated_task("bad", ForceExecutionResult=0, FailPackageOnFailure="True")
    await ssis.expect_success(
        build_package(
            first, build_note_task("next"), edges=build_chain("bad", "next"), MaxErrorCount=0
        )
    )
    assert ssis.notes == ["next"]


async def test_execution_value_of_sql_is_its_row_count(ssis_project):
    tasks = [
        build_note_task("a", ExecValueVariable=make_guid("n")),
        build_note_task("b", ExecValueVariable="User::fixed"),
    ]
    variables = [build_variable("n", 0), build_variable("fixed", 0, expr="7")]
    assert (
        await ssis_project.expect_success(build_package(*tasks, variables=variables))
    ).variables["n"] == 1


@pytest.mark.parametrize("stops", [False, True])
async def test_propagate_expression_controls_error_propagation(ssis, stops):
    propagates = build_variable("System::Propagate", True, expr="!@stops")
    inner = build_handler(
        "OnError", build_note_task("say", "System::SourceDescription"), variables=[propagates]
    )
    tasks = build_package(
        build_gated_task("load", Description="the load", handlers=[inner]),
        variables={"stops": stops, "threads": -1},
        expressions={"MaxConcurrentExecutables": "@threads"},
    )
    assert (await ssis.run(tasks)).status == ("succeeded" if stops else "failed")
    assert ssis.notes == ["the load"]
