"""Passwords that SSIS keeps in plain text."""

import pytest

from packtrain_ssis.translation.password_detection import find_passwords
from support.dtsx import (
    build_configuration,
    build_configuration_file,
    build_database_manager,
    build_expression_task,
    build_note_task,
    build_package,
    build_package_task,
    build_parameter,
    build_process_task,
    build_project_parameters,
    build_text_element,
    build_variable,
)  # fmt: skip

LOGIN = "Data Source=db.example.com;User ID=etl;Password={};Provider=SQLOLEDB.1;"


def find_files_containing(password, project_directory):
    files = (
        item
        for item in project_directory.rglob("*")
        if item.suffix not in (".dtsx", ".params", ".dtsConfig")
    )
    return [
        item.name for item in files if item.is_file() and password.encode() in item.read_bytes()
    ]


def write_project_with_passwords(ssis):
    ssis.write("Project.params", build_project_parameters(shared=LOGIN.format("hidden 1")))
    values = {
        r"\Package.Variables[$Package::key]": "hidden-2",
        r"\Package.Connections[dw].Properties[UserName]": "etl",
    }
    ssis.write("set.dtsConfig", build_configuration_file(values))
    variables = [
        build_variable("login", LOGIN.format("'hidden;3'")),
        build_variable("word", "hidden-4"),
        build_variable("built", expr='"Server=a;Pwd=" + @word + ";"'),
        build_variable("fixed", expr='"Server=" + @copy + ";Password=hidden-5"'),
        build_variable("FtpPassword", "hidden-6"),
        build_variable("UsePassword", "Y"),
        build_variable("copy"),
    ]
    return build_package(
        build_expression_task(
            "copy", "@copy = @login + @word + @FtpPassword + @[$Project::shared] + @fixed"
        ),
        build_note_task("say", "User::UsePassword"),
        build_process_task("nested", "dtexec", "/F a.dtsx /De hidden-7 /Rep E", Disabled="True"),
        variables=variables,
        parameters=[build_parameter("key", sensitive=True), build_parameter("pass", "hidden-8")],
        managers=[build_database_manager(expressions={"Password": "@[$Package::pass]"})],
        configurations=[build_configuration(1, r"C:\set.dtsConfig")],
    )


async def test_passwords_are_absent_from_state_directory(ssis):
    await ssis.expect_success(write_project_with_passwords(ssis), parameters={"pass": "hidden-9"})
    assert find_files_containing("hidden", ssis.path) == []


async def test_passwords_are_absent_from_converted_project(ssis, runtime):
    file = ssis.write("Main.dtsx", write_project_with_passwords(ssis))
    project = ssis.convert(file, "--map-path", f"C:={ssis.path}")
    assert find_files_containing("hidden", project) == []
    assert "UsePassword: Y" in (project / "packages/Main.yaml").read_text()
    problems = await runtime.validate(project, offline=True)
    assert [str(item) for item in problems if item.severity == "error"] == []


async def test_connection_string_can_still_be_bound_to_a_child(ssis_project, monkeypatch):
    monkeypatch.setenv("SSIS_MAIN_LOGIN_PASSWORD", "s3cret")
    ssis_project.write(
        "Child.dtsx",
        build_package(build_note_task("say", "$Package::to"), parameters=[build_parameter("to")]),
    )
    calls = build_package_task("call", "Child.dtsx", bindings={"to": "User::login"})
    await ssis_project.expect_success(
        build_package(calls, variables={"login": LOGIN.format("s3cret")})
    )
    assert ssis_project.notes == [LOGIN.format("s3cret")]


@pytest.mark.parametrize("source", ["environment", "table"])
async def test_configured_connection_string_is_not_recorded(ssis_project, monkeypatch, source):
    path = r"\Package.Connections[far].Properties[ConnectionString]"
    monkeypatch.setenv("FAR", LOGIN.format("hidden"))
    ssis_project.run_sql(
        "CREATE TABLE c (ConfigurationFilter TEXT, PackagePath TEXT, ConfiguredValue TEXT)"
    )
    ssis_project.run_sql("INSERT INTO c VALUES ('f', ?, ?)", [path, LOGIN.format("hidden")])
    stored = (
        build_configuration(7, "dw;c;f")
        if source == "table"
        else build_configuration(2, "FAR", path)
    )
    managers = [build_database_manager(), build_database_manager("far")]
    await ssis_project.expect_success(
        build_package(build_note_task("say"), managers=managers, configurations=[stored])
    )
    assert find_files_containing("hidden", ssis_project.path) == ["dw.db"]


async def test_configuration_table_falls_back_to_password_parameter(ssis, monkeypatch):
    monkeypatch.setenv("SSIS_CM_FAR_PASSWORD", "given")
    ssis.run_sql(
        "CREATE TABLE c (ConfigurationFilter TEXT, PackagePath TEXT, ConfiguredValue TEXT)"
    )
    remote_manager = build_database_manager("far").replace(
        "/>", f">{build_text_element('DTS:Password', 'AQID')}</DTS:ConnectionManager>"
    )
    print_task = build_note_task("say", "Configured::far.Password")
    stored = [build_configuration(7, "dw;c;f")]
    await ssis.expect_success(
        build_package(
            print_task, managers=[build_database_manager(), remote_manager], configurations=stored
        )
    )
    assert ssis.notes == ["given"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ('Password = a"b\\c d;Server=x', ['a"b\\c d']),
        ("Server=x;PWD={a;b}", ["a;b"]),
        ('Server=x;Password="a;b";', ["a;b"]),
        ("Server=x;Password=;User ID=etl", []),
        ({"expr": """"Server=x;Password='" + @word + "';\""""}, []),
        ({"expr": r'"Server=x;Password=\"" + @word + "\";"'}, []),
    ],
)
def test_find_passwords_handles_every_quoting_style(setting, expected):
    assert find_passwords(setting) == expected
