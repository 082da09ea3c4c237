"""Loading definitions, and the error messages for invalid ones."""

import json
from contextlib import suppress

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import DefinitionError, Package, Sequence, Task
from support.project_directory import REPOSITORY


async def load_problems(project_directory, runtime, text):
    with pytest.raises(DefinitionError) as raised:
        await runtime.load(project_directory.write("p.yaml", text))
    assert {problem.file for problem in raised.value.problems} == {
        str(project_directory / "p.yaml")
    }
    return [(problem.line, problem.message) for problem in raised.value.problems]


async def test_loader_reports_all_errors_with_their_lines(project_directory, runtime):
    problems = await load_problems(
        project_directory,
        runtime,
        """\
        varaibles: {}
        parameters: {day: {type: dtae}, n: {type: int, default: x}}
        tasks:
          load:
            sql: {conection: dw, query: SELECT 1}
            retires: 2
          a: {wait: 1, after: [b]}
          b: {wait: 1, after: [a]}
          c: {wait: soon, after: [laod]}
          d: {sqll: {}}
          e: {set: {x: "1 +"}, timeout: {expr: "(1"}}
          f: {wait: 1, process: [ls]}
          g: {wait: 1, after: [{task: a, outcome: fail}]}
          h: {wait: 1}
          h: {wait: 2}
          a/b: {wait: 1}
          i: {foreach: {as: x}}
          j: {description: nothing to do}
        """,
    )
    expected = [
        (1, "unknown key 'varaibles'; did you mean 'variables'?"),
        (2, "unknown type 'dtae'; did you mean 'date'?"),
        (2, "'x' is not a valid int"),
        (5, "missing key 'connection'"),
        (5, "unknown key 'conection'; did you mean 'connection'?"),
        (6, "unknown key 'retires'; did you mean 'retries'?"),
        (8, "these tasks form a cycle: a -> b -> a"),
        (9, "'soon' is not a duration"),
        (9, "unknown task 'laod'; did you mean 'load'?"),
        (10, "unknown key 'sqll'; did you mean 'sql'?"),
        (11, "unexpected end: expected )"),
        (11, "unexpected end: expected a value"),
        (12, "a task has one type, but this has wait and process"),
        (13, "unknown value 'fail'; did you mean 'failure'?"),
        (15, "duplicate key 'h', first written on line 14"),
        (16, "'a/b' cannot be a name"),
        (17, "expected exactly one of files, items, rows"),
        (18, "the task has no type"),
    ]
    assert [line for line, _ in problems] == [line for line, _ in expected]
    for (_, message), (_, expected_text) in zip(problems, expected, strict=True):
        assert message.startswith(expected_text)


@pytest.mark.parametrize(
    ("text", "line", "expected_text"),
    [
        ("", 1, "the file is empty"),
        ("- a", 1, "not a mapping"),
        ("tasks:\n\ta: 1", 2, "indent with spaces"),
        ("tasks:\n  a: {set: {n: @n}}", 2, "quote a value that starts with @"),
        ('description: "C:\\data"', 1, "single quotes"),
        ("tasks: {}\n---\ntasks: {}", 2, "second"),
        ("description: !!python/object:os.system x", 1, "tags"),
        ("tasks:\n  a: {foreach: {files: *.csv}}", 2, "quote"),
        (b"tasks: {}\ndescription: caf\xe9\n", 2, "UTF-8"),
        ("tasks: [a]", 1, "expected a mapping"),
        ("tasks: {a: ls}", 1, "expected a mapping"),
        ("tasks:\n  a:\n", 2, "no type"),
        ("connections: {dw: {password: x}}", 1, "missing key 'url'"),
        ("description: " + "[" * 30_000, 1, "at most 50"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            18,
            "aliases",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_unreadable_file_reports_reason_and_line(
    project_directory, runtime, text, line, expected_text
):
    ((actual_line, message),) = await load_problems(project_directory, runtime, text)
    assert (actual_line, expected_text in message) == (line, True), message


async def test_yaml_scalars_are_not_reinterpreted(project_directory):
    scalars = ["10:00", "no", "on", "007", "0x10", "1_000", "1e3", "2027-01-02", "+1", ".5", "NA"]
    variables = "".join(f"  v{n}: {word}\n" for n, word in enumerate(scalars))
    result = await project_directory.expect_success(
        f"variables:\n{variables}  version: {{type: string, value: 1.10}}"
    )
    assert list(result.variables.values()) == [*scalars, "1.10"]


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
async def test_yaml_reader_accepts_bom_crlf_and_utf16(project_directory, encode):
    text = "variables: {s: é}\ntasks:\n  a: &base\n    set: {s: '@s + @s'}\n  b:\n    <<: *base\n    after: a\n"
    assert (await project_directory.expect_success(encode(text))).variables["s"] == "éééé"


def create_nested_package(depth):
    tasks = {"t": {"set": {"n": 1}}}
    for _ in range(depth):
        tasks = {"t": {"foreach": {"items": [1], "tasks": tasks}}}
    return json.dumps({"variables": {"n": 0}, "tasks": tasks})


async def test_container_nesting_is_limited_to_50(project_directory, runtime):
    assert (await project_directory.expect_success(create_nested_package(50))).variables["n"] == 1
    for depth in (51, 64, 80):
        assert (
            "at most 50"
            in (await load_problems(project_directory, runtime, create_nested_package(depth)))[0][1]
        )


async def test_task_count_and_file_size_are_limited(project_directory, runtime):
    many = Task(Sequence(tasks=dict.fromkeys(map(str, range(1000)), Task(print))))
    with pytest.raises(DefinitionError, match="at most 200,000 tasks"):
        Package(name="p", tasks=dict.fromkeys(map(str, range(200)), many))
    assert "64 MB" in (await load_problems(project_directory, runtime, b"#" * (65 << 20)))[0][1]


async def test_task_count_is_checked_before_tasks_are_built(project_directory, runtime):
    thousand = ", ".join(f"t{n}: {{misspelt: 1}}" for n in range(1000))
    aliased_tasks = "".join(f"  s{n}: {{sequence: {{tasks: *few}}}}\n" for n in range(200))
    text = f"tasks:\n  first: {{for: {{tasks: &few {{{thousand}}}}}}}\n{aliased_tasks}"
    ((_, message),) = await load_problems(project_directory, runtime, text)
    assert "at most 200,000 tasks, not 201,201" in message


def test_python_definitions_are_validated_and_frozen():
    with pytest.raises(DefinitionError, match=r"test_definitions.py:\d+: retires: .* 'retries'"):
        Task(print, retires=2)
    with pytest.raises(DefinitionError, match="did you mean 'first'"):
        Package(name="p", tasks={"first": Task(print), "b": Task(print, after=["frist"])})
    package = Package(name="p", tasks={"a": Task(print)})
    with pytest.raises(ValueError, match="frozen"):
        package.name = "q"
    with pytest.raises(TypeError):
        package.tasks["b"] = Task(print)


KEYS = st.sampled_from(
    [
        "tasks",
        "a",
        "b",
        "after",
        "task",
        "when",
        "sql",
        "set",
        "wait",
        "process",
        "python",
        "sequence",
        "for",
        "foreach",
        "package",
        "while",
        "items",
        "files",
        "as",
        "name",
        "parameters",
        "variables",
        "type",
        "value",
        "default",
        "expr",
        "handlers",
        "error",
        "retries",
        "timeout",
        "connections",
        "url",
        "checkpoint",
        "disabled",
        "action",
        "place",
        "step",
        "rows",
        "flow",
        "read",
        "file",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | KEYS | st.just("@a"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300)
@given(
    package_keys=st.dictionaries(KEYS, VALUES, max_size=2),
    task=st.dictionaries(KEYS, VALUES, max_size=3),
)
async def test_arbitrary_document_loads_or_raises_definition_error(
    project_directory, runtime, package_keys, task
):
    with suppress(DefinitionError):
        package = await runtime.load(
            project_directory.write("p.yaml", json.dumps({"tasks": {"t": task}} | package_keys))
        )
        assert package.name


def test_json_schema_accepts_examples_and_rejects_invalid_tasks(project_directory):
    schemas = {
        kind: json.loads(project_directory.run_cli("schema", kind).stdout)
        for kind in ("package", "project")
    }
    files = [
        *REPOSITORY.glob("examples/warehouse/**/*.yaml"),
        *REPOSITORY.glob("runtime/**/*.yaml"),
    ]
    assert len(files) > 8
    for file in files:
        schema = schemas["project" if file.stem == "project" else "package"]
        jsonschema.Draft202012Validator(schema).validate(yaml.safe_load(file.read_text()))
    for task in ({"wait": 1, "retires": 1}, {"sql": {"conection": "dw"}}, {"retries": 1}):
        assert not jsonschema.Draft202012Validator(schemas["package"]).is_valid(
            {"tasks": {"t": task}}
        )


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("tasks: {t: {wait: 0, retry: 2}}", "did you mean 'retries'?"),
        ("tasks: {t: {wait: 0, depends_on: a}}", "did you mean 'after'?"),
        ("checkpoint: [yes]", "a mapping with keys from"),
        ("variables: {v: {type: decimal(12,2)}}", "quote one that has a comma"),
    ],
)
async def test_error_message_suggests_fix_for_common_mistake(
    project_directory, runtime, text, expected_text
):
    assert expected_text in str(await load_problems(project_directory, runtime, text))


@pytest.mark.parametrize(
    ("text", "line", "code_point"),
    [
        ("description:\xa0Load\ntasks: {t: {log: hi}}", 1, "U+00A0 (no-break space)"),
        ("tasks:\n\xa0\xa0t: {log: hi}", 2, "U+00A0"),
        ("tasks:\n  t: {log:\u3000hi}", 2, "U+3000"),
        ("tasks:\n  t:\n    \u200blog: hi", 3, "U+200B"),
    ],
)
async def test_unicode_space_is_reported_as_cause(
    project_directory, runtime, text, line, code_point
):
    problems = await load_problems(project_directory, runtime, text.encode())
    assert [number for number, message in problems if code_point in message] == [line]


async def test_unicode_space_in_text_is_no_problem(project_directory, runtime):
    text = "tasks:\n  t: {log: 'a:\xa0b'}  # c:\xa0d\n  u: {log: 10\xa0km}\n"
    await project_directory.expect_success(text)
    assert sorted(project_directory.log) == ["10\xa0km", "a:\xa0b"]
    problems = await load_problems(project_directory, runtime, f"{text}unknown: 1")
    assert [line for line, _ in problems] == [4]


@pytest.mark.parametrize("raw_name", ["", "null", '""'])
async def test_empty_name_gets_default(project_directory, runtime, raw_name):
    project_directory.write("shop/project.yaml", f"name: {raw_name}\nmain: load")
    project_directory.write(
        "shop/packages/load.yaml", f"name: {raw_name}\ntasks: {{t: {{log: a}}}}"
    )
    run = await runtime.start(project_directory / "shop")
    paths = [event.path async for event in run.events() if event.event == "task_started"]
    assert "load/t" in paths
