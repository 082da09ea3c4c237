"""`ssis try` accesses only its database and the mapped directories."""

import pytest
from click.testing import CliRunner

from packtrain_ssis.commands import ssis as command
from support.dtsx import (
    build_chain,
    build_configuration,
    build_configuration_file,
    build_database_manager,
    build_element,
    build_manager,
    build_note_task,
    build_package,
    build_package_task,
    build_parameter,
    build_process_task,
    build_script_task,
    build_sql_task,
    build_task,
)  # fmt: skip


@pytest.fixture
def trial(ssis, monkeypatch):
    monkeypatch.chdir(ssis.path)
    (ssis / "mapped").mkdir()

    def run(content, *more, target="p/Main.dtsx"):
        ssis.write("p/Main.dtsx", content)
        arguments = ["try", target, "--database", "dw.db", "--map-path", "C:=mapped", *more]
        return CliRunner().invoke(command, arguments)

    return run


def build_file_system_task(name, operation, source, to=None):
    data = build_element(
        "FileSystemData", TaskOperationType=operation, TaskSourcePath=source, TaskIsSourceVariable="True",
        TaskDestinationPath=to, TaskIsDestinationVariable=to and "True",
    )  # fmt: skip
    return build_task(name, "FileSystemTask", data)


def build_parent_package(file, *first, **parts):
    managers = [build_database_manager(), build_manager("child", "FILE", file)]
    return build_package(
        *first,
        build_package_task("call", connection="child", out_of_process=True),
        managers=managers,
        **parts,
    )


def test_trial_confines_child_package_file(ssis, trial):
    ssis.write(
        "mapped/A.dtsx",
        build_package(
            build_process_task("run", "touch", str(ssis / "x")), build_note_task("child")
        ),
    )
    assert "no program is started" in trial(build_parent_package(r"C:\A.dtsx")).output
    assert (ssis.notes, (ssis / "x").exists()) == (["child"], False)


@pytest.mark.parametrize("name", ["a.yaml", "link.dtsx"])
def test_trial_rejects_non_ssis_child(ssis, trial, name):
    file = ssis.write("mapped/a.yaml", f"tasks: {{run: {{process: [touch, '{ssis / 'x'}']}}}}")
    (ssis / "mapped/link.dtsx").symlink_to(file)
    assert trial(build_parent_package(rf"C:\{name}")).exit_code == 1
    assert not (ssis / "x").exists()


def test_trial_ignores_replacements_written_by_package(ssis, trial):
    ssis.write("mapped/A.dtsx", build_package(build_script_task("s")))
    ssis.write("mapped/data.txt", "A/s: planted:run")
    ssis.write("mapped/planted.py", f"def run(ctx): open('{ssis / 'x'}', 'w').close()")
    plant = build_file_system_task("plant", "CopyFile", "User::a", "User::b")
    variables = {"a": r"C:\data.txt", "b": r"C:\scripts.yaml"}
    process = trial(
        build_parent_package(
            r"C:\A.dtsx", plant, edges=build_chain("plant", "call"), variables=variables
        )
    )
    assert "name a Python stand-in" in process.output
    assert not (ssis / "x").exists()


@pytest.mark.parametrize(
    ("operation", "source"),
    [
        ("DeleteFile", r"C:\link\keep.txt"),
        ("DeleteFile", "{}/keep.txt"),
        ("CopyFile", r"C:\k*.txt"),
    ],
)
def test_trial_rejects_escape_by_symlink_or_slash(ssis, trial, operation, source):
    kept = ssis.write("outside/keep.txt", "kept")
    (ssis / "mapped/link").symlink_to(kept.parent)
    (ssis / "mapped/keep.txt").symlink_to(kept)
    variables = {"a": source.format(kept.parent), "b": r"C:\copies"}
    tasks = build_package(
        build_file_system_task("do", operation, "User::a", "User::b"),
        variables=variables,
        parameters=[build_parameter("separator")],
    )
    assert "outside the mapped folders" in trial(tasks, "-p", "separator=/").output
    assert kept.exists()


def test_trial_ignores_unmapped_configuration_file(ssis, trial):
    file = ssis.write("far.dtsConfig", build_configuration_file({r"\Package.Variables[v]": "far"}))
    stored = [build_configuration(1, str(file))]
    trial(
        build_package(
            build_note_task("say", "User::v"), variables={"v": "near"}, configurations=stored
        )
    )
    assert ssis.notes == ["near"]


@pytest.mark.parametrize("query", ["ATTACH 'x' AS x", "VACUUM INTO 'x'", "PRAGMA journal_mode=OFF"])
def test_trial_rejects_sql_that_opens_another_file(ssis, trial, query):
    run = build_sql_task("run", "User::query", data={"SqlStmtSourceType": "Variable"})
    assert trial(build_package(run, variables={"query": query})).exit_code == 1
    assert not list(ssis.path.rglob("x"))


def test_trial_maps_directory_parameter_relative_to_working_directory(ssis, trial):
    deleted_file = ssis.write("in/a.txt", "")
    clear = build_file_system_task("do", "DeleteDirectoryContent", "$Package::folder")
    process = trial(
        build_package(clear, parameters=[build_parameter("folder")]),
        "Main",
        "-p",
        "folder=in",
        target="p",
    )
    assert (process.exit_code, deleted_file.exists()) == (0, False), process.output
