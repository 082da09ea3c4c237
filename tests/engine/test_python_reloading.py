import gc
import os
import sys

import pytest

PACKAGE = """
    variables: {seen: ""}
    tasks: {record: {python: "steps:record"}}
"""
STEPS = """
    {import_statement}

    def record(ctx):
        ctx.variables["seen"] = version.NAME
"""


@pytest.mark.parametrize(
    ("import_statement", "file_name"),
    [
        ("import version", "version.py"),
        ("lazy import version", "version.py"),
        ("from library import version", "library/version.py"),
        ("from library.nested import version", "library/nested/version/__init__.py"),
    ],
)
async def test_new_run_imports_edited_module(
    project_directory, runtime, import_statement, file_name
):
    package_file = project_directory.write("main.yaml", PACKAGE)
    project_directory.write("steps.py", STEPS.format(import_statement=import_statement))
    project_directory.write("library/other.py", "")
    for name in ("v1", "v2", "v3"):
        os.utime(project_directory.write(file_name, f"NAME = '{name}'"), (0, 0))
        assert (await runtime.run(package_file)).variables["seen"] == name


async def test_unchanged_module_is_imported_once(project_directory, runtime):
    package_file = project_directory.write("main.yaml", PACKAGE)
    project_directory.write(
        "steps.py",
        """
        calls = []

        def record(ctx):
            calls.append(ctx.run_id)
            (ctx.folder / f"{ctx.run_id}.csv").touch()
            ctx.variables["seen"] = str(len(calls))
        """,
    )
    assert [(await runtime.run(package_file)).variables["seen"] for _ in range(3)] == list("123")


async def test_run_in_progress_keeps_its_modules(project_directory, runtime, executor):
    project_directory.write("version.py", "NAME = 'v1'")
    project_directory.write("late.py", STEPS.format(import_statement="import version"))
    project_directory.write(
        "steps.py",
        """
        def edit(ctx):
            (ctx.folder / "version.py").write_text("NAME = 'v2'")
        """,
    )
    project_directory.write("child.yaml", 'tasks: {record: {python: "late:record"}}')
    package_file = project_directory.write(
        "main.yaml",
        f"""
        variables: {{seen: ""}}
        tasks:
          edit: {{python: "steps:edit", delay_validation: true}}
          call: {{after: [edit], package: {{name: child, executor: {executor}}}}}
        """,
    )
    assert (await runtime.run(package_file)).variables["seen"] == "v1"
    assert (await runtime.run(package_file)).variables["seen"] == "v2"


async def test_overlapping_runs_each_keep_their_version(project_directory, runtime):
    project_directory.write(
        "steps.py", "def record(ctx):\n import version\n ctx.variables['seen'] = version.NAME"
    )
    package_file = project_directory.write(
        "main.yaml",
        """
        parameters: {gate: ""}
        variables: {seen: ""}
        tasks:
          gate: {wait: {file: {expr: "@gate"}, every: 5ms, stable_for: 0}}
          record: {after: [gate], python: "steps:record"}
        """,
    )
    project_directory.write("version.py", "NAME = 'v1'")
    first_run = await runtime.start(package_file, parameters={"gate": "go"})
    project_directory.write("version.py", "NAME = 'v2'")
    second_result = await runtime.run(package_file, parameters={"gate": "main.yaml"})
    project_directory.write("go", "")
    assert second_result.variables["seen"] == "v2"
    assert (await first_run.wait()).variables["seen"] == "v1"


async def test_superseded_modules_are_unloaded(project_directory, persistent_runtime):
    package_file = project_directory.write("main.yaml", PACKAGE)
    project_directory.write("steps.py", STEPS.format(import_statement="import version"))
    for index in range(5):
        gc.collect()
        version_file = project_directory.write("version.py", f"NAME = 'v{index}'")
        (await persistent_runtime.run(package_file)).raise_for_status()
    modules = [module for name, module in sys.modules.items() if name.endswith(".version")]
    files = [getattr(module, "__file__", None) for module in modules]
    assert 1 <= files.count(str(version_file)) <= 2
