"""The two passes, `delay_validation` at every level, and the design-time check."""

import pytest

from packtrain import DefinitionError, NotFoundError, Package, Task, TaskType

STAGING = """
    connections: {{dw: "sqlite:///dw.db"}}
    delay_validation: {package}
    tasks:
      create: {{sql: {{connection: dw, query: CREATE TABLE staging AS SELECT 7 AS n}}}}
      group:
        after: [create]
        delay_validation: {container}
        sequence:
          tasks:
            copy:
              delay_validation: {task}
              flow:
                source: {{read: {{connection: dw, table: staging}}}}
                save: {{write: {{file: out.csv}}}}
      drop: {{after: [group], sql: {{connection: dw, query: DROP TABLE staging}}}}
"""


def build_staging_package(delayed=None):
    return STAGING.format(**{level: level == delayed for level in ("package", "container", "task")})


async def test_flow_on_missing_table_fails_before_any_task_runs(
    project_directory,
):
    message = await project_directory.expect_failure(build_staging_package())
    assert "staging" in message
    assert "set delay_validation: true" in message
    assert (project_directory.started, (project_directory / "dw.db").exists()) == ([], False)


@pytest.mark.parametrize("level", ["package", "container", "task"])
async def test_delayed_validation_succeeds_at_any_level(project_directory, level):
    await project_directory.expect_success(build_staging_package(level))
    assert project_directory.read("out.csv").split() == ["n", "7"]


@pytest.mark.parametrize(
    ("level", "is_silent"), [("package", False), ("container", True), ("task", True)]
)
async def test_design_time_validation_uses_only_task_and_container_flags(
    project_directory, level, is_silent
):
    problems = await project_directory.validate(build_staging_package(level))
    assert [(p.path, p.line) for p in problems] == ([] if is_silent else [("main/group/copy", 11)])


async def test_bad_sql_passes_validation_and_fails_when_it_runs(project_directory):
    package = """
        connections: {dw: "sqlite:///dw.db"}
        tasks:
          create: {sql: {connection: dw, query: CREATE TABLE t (n)}}
          insert: {after: [create], sql: {connection: dw, query: INSERT INTO t VALEUS (1)}}
    """
    assert await project_directory.validate(package) == []
    assert "syntax error" in await project_directory.expect_failure(package)
    assert project_directory.started == ["main/create", "main/insert"]


class Probe(TaskType):
    calls: object

    async def check(self, ctx):
        self.calls.append(f"check {ctx.path[2:]}")
        if ctx.path.endswith("bad"):
            raise NotFoundError("it is missing")

    async def run(self, ctx):
        self.calls.append(f"run {ctx.path[2:]}")


@pytest.mark.parametrize(
    ("is_delayed", "first_pass"), [(False, ["check a", "check b"]), (True, [])]
)
async def test_task_is_validated_twice_or_once_if_delayed(runtime, is_delayed, first_pass):
    tasks = {"a": Task(Probe(calls=(calls := []))), "b": Task(Probe(calls=calls), after=["a"])}
    await runtime.run(Package(name="p", delay_validation=is_delayed, tasks=tasks))
    assert calls == [*first_pass, "check a", "run a", "check b", "run b"]


async def test_second_pass_cannot_be_turned_off(runtime):
    task = Task(Probe(calls=(calls := [])), delay_validation=True)
    result = await runtime.run(Package(name="p", delay_validation=True, tasks={"bad": task}))
    assert (calls, result.error.message) == (["check bad"], "it is missing")


LATE_CONNECTION = """
    connections:
      dw: {{url: "sqlite:///made/later.db", delay_validation: {}}}
    tasks:
      make: {{process: [mkdir, made]}}
      use: {{after: [make], sql: {{connection: dw, query: CREATE TABLE t (n)}}}}
"""


async def test_connection_is_opened_early_unless_it_is_delayed_or_offline(project_directory):
    assert "made" in await project_directory.expect_failure(LATE_CONNECTION.format(False))
    assert await project_directory.validate(LATE_CONNECTION.format(False), offline=True) == []
    await project_directory.expect_success(LATE_CONNECTION.format(True))


async def test_first_pass_reports_everything_with_its_line(project_directory):
    project_directory.write("child.yaml", "parameters: {day: {type: date, required: true}, n: 0}")
    await project_directory.expect_failure("""\
        connections: {dw: "sqlite:///dw.db"}
        variables: {total: 0, label: {expr: '"n" + @total'}}
        tasks:
          a: {set: {totl: "1", total: '"one"'}}
          b: {after: [{task: a, when: "@total"}], sql: {connection: wd, query: SELECT 1}}
          never: {after: [{task: a, outcome: failure}], process: [no-such-program]}
          c: {package: {name: child, parameters: {m: 1}}}
          d: {package: chlid}
          off: {disabled: true, process: [not-checked]}
          loop: {foreach: {files: "*.csv", as: file, tasks: {t: {set: {total: "@file * 2"}}}}}
        handlers:
          error: {tasks: {h: {set: {total: "@[System::ErorrCode]"}}}}
    """)
    (problems,) = (
        event.problems for event in project_directory.events if event.event == "validation_finished"
    )
    expected = [
        (2, "cannot mix text with a number"),
        (12, "did you mean 'System::ErrorCode'"),
        (4, "did you mean 'total'"),
        (4, "holds a number, to text"),
        (5, "must be true or false"),
        (5, "unknown connection 'wd'"),
        (6, "no-such-program"),
        (7, "unknown parameter 'm'; choose from day, n; the parameter 'day' is required"),
        (8, "did you mean 'child'"),
        (10, "cannot mix text with a number"),
    ]
    assert [problem.line for problem in problems] == [line for line, _ in expected]
    for problem, (_, words) in zip(problems, expected, strict=True):
        assert words in problem.message
    assert project_directory.started == [
        "main/on:error",
        "main/on:error/h",
    ]  # someone may need paging


async def test_loop_item_dependency_is_validated_in_second_pass(project_directory):
    await project_directory.expect_success("""
        tasks:
          loop: {foreach: {items: ["true"], tasks: {t: {process: [{expr: "@item"}]}}}}
    """)


async def test_warning_stops_run_only_when_requested(project_directory):
    package = """
        parameters: {key: {default: hunter2, sensitive: true}}
        tasks: {t: {process: ["true", {expr: "@key"}]}}
    """
    assert [problem.severity for problem in await project_directory.validate(package)] == [
        "warning"
    ]
    await project_directory.expect_success(package)
    assert "process list" in await project_directory.expect_failure(package, warn_as_error=True)


async def test_project_validation_checks_children_in_caller_scope(project_directory, runtime):
    project_directory.write("project.yaml", "main: z_parent")
    project_directory.write(
        "packages/z_parent.yaml", "variables: {n: 0}\ntasks: {c: {package: child}}"
    )
    project_directory.write("packages/child.yaml", "tasks: {t: {set: {n: '@n + 1'}}}")
    project_directory.write(
        "packages/alone.yaml", "parameters: {p: {required: true}}\ntasks: {t: {process: [nope]}}"
    )
    assert [problem.path for problem in await runtime.validate(project_directory.path)] == [
        "alone/t"
    ]
    project_directory.write("packages/alone.yaml", "taks: {}")
    project_directory.write("packages/other.yaml", "tasks: {t: {}}")
    with pytest.raises(DefinitionError) as raised:
        await runtime.validate(project_directory.path)
    assert len(raised.value.problems) == 2
    assert (await runtime.run(project_directory.path)).status == "succeeded"


@pytest.mark.parametrize(
    ("password", "hint"),
    [
        ("{expr: '@key'}", "the environment lacks NO_SUCH_PASSWORD"),
        ("'@key'", "to read a parameter write {expr: ...}"),
    ],
)
async def test_rejected_login_is_reported_once_by_name(project_directory, postgres, password, hint):
    read = "{flow: {r: {read: {connection: dw, table: t}}, w: {write: {file: out.csv}}}}"
    (problem,) = await project_directory.validate(f"""
        parameters: {{key: {{type: string, sensitive: true, env: NO_SUCH_PASSWORD}}}}
        connections: {{dw: {{url: "{postgres.get_url(user="etl")}", password: {password}}}}}
        tasks: {{a: {read}, b: {read}}}
    """)
    assert problem.message.startswith("connection 'dw': ")
    assert problem.message.endswith(hint)


@pytest.mark.parametrize(
    ("task", "ending"),
    [
        ("{foreach: {files: '@inbox/*.csv', tasks: {}}}", "write {expr: ...}"),
        ("{foreach: {files: '${inbox}/*.csv', tasks: {}}}", "write {expr: ...}"),
        ("{foreach: {files: 'me@home/*.csv', tasks: {}}}", "set delay_validation: true"),
        ("{package: mian}", "did you mean 'main'?"),
    ],
)
async def test_missing_resource_error_has_matching_hint(project_directory, task, ending):
    (problem,) = await project_directory.validate(f"tasks: {{t: {task}}}")
    assert problem.message.endswith(ending)


@pytest.mark.parametrize(("outer", "own"), [("0", "300ms"), ("300ms", "0")])
async def test_timeout_also_bounds_a_check_that_waits_for_a_lock(
    project_directory, postgres_database, outer, own
):
    postgres_database.run_sql("CREATE TABLE t (n INT)")
    with postgres_database.connect() as rival, rival.transaction():
        rival.execute("LOCK TABLE t")
        message = await project_directory.expect_failure(f"""
            connections: {{dw: "{postgres_database.url}"}}
            tasks:
              group:
                timeout: {outer}
                sequence:
                  tasks:
                    copy:
                      timeout: {own}
                      flow:
                        a: {{read: {{connection: dw, table: t}}}}
                        b: {{write: out.csv}}
        """)
    assert "timed out after 0.3s" in message
    (found,) = (event for event in project_directory.events if event.event == "validation_finished")
    assert [problem.severity for problem in found.problems] == ["warning"]
    assert "left until just before it runs" in found.problems[0].message
