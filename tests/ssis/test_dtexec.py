import re

import pytest
from click.testing import CliRunner

from packtrain_ssis.dtexec.command import dtexec as command
from support.dtsx import (
    build_chain,
    build_configuration,
    build_configuration_file,
    build_container,
    build_database_manager,
    build_gated_task,
    build_manager,
    build_note_task,
    build_package,
    build_package_task,
    build_parameter,
    build_project_parameters,
    build_script_task,
    build_sql_task,
    make_guid,
)  # fmt: skip

COLOUR = r"\Package.Variables[User::colour].Value"


@pytest.fixture
def dtexec(ssis, monkeypatch):
    monkeypatch.chdir(ssis.path)
    monkeypatch.setenv("PACKTRAIN_MAP_PATH", f"C:\\={ssis.path}|D:\\=elsewhere")
    ssis.write(
        "Main.dtsx",
        build_package(
            build_note_task("say", "User::colour"), variables={"colour": "grey"}, VersionBuild=4
        ),
    )
    return lambda *arguments: CliRunner().invoke(
        command, [*arguments, *ssis.options], catch_exceptions=False
    )


def test_dtexec_prints_result_code_and_timings(ssis):
    ssis.write("Main.dtsx", build_package(build_gated_task("load")))
    process = ssis.run_cli(
        "dtexec",
        "/FILE",
        ssis / "Main.dtsx",
        "/CHECKPOINTING",
        "OFF",
        "/REPORTING",
        "E",
        *ssis.options,
    )
    assert process.returncode == 1
    assert re.search(
        r"Error: \d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d\d\n   Code: 0x\w{8}\n   Source: load\n   Description: .+\nEnd Error\n"
        r"DTExec: The package execution returned DTSER_FAILURE \(1\)\.\nStarted:  .+\nFinished: .+\nElapsed:  [\d.]+ seconds\n",
        process.stdout,
    )
    ssis.open_gate()
    assert ssis.run_cli("resume").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["/set", f"{COLOUR};red"], "red"),
        (["-SET", r'"\Package.Variables[colour].Properties[Value]";"a;b"'], "a;b"),
        (["/Set", f"{COLOUR};red", "/Conf", r"C:\blue.dtsConfig"], "blue"),
        (["/Conf", "blue.dtsConfig", "/Set", f'{COLOUR};"\\"x y\\""'], "x y"),
        (
            ["/Com", "options.txt", "/X86", "/Rem", "nightly", "/M", "-1", "/VerifyB", "1;0;4"],
            "from file",
        ),
        (["/Set", r"\Package\say.Disable;True", "/VerifyP", make_guid("Package")], None),
        (["/Va"], None),
    ],
)
def test_dtexec_applies_overrides_left_to_right(ssis, dtexec, arguments, expected_text):
    ssis.write("blue.dtsConfig", build_configuration_file({COLOUR: "blue"}))
    ssis.write("options.txt", f'/Rem the colour\n/Set {COLOUR};"from file"\n')
    process = dtexec("/f", r"C:\main.dtsx", *arguments)
    assert process.exit_code == 0, process.output
    assert "DTSER_SUCCESS (0)" in process.output
    assert ssis.notes == [expected_text] * bool(expected_text)


def test_stored_configuration_overrides_command_line(ssis, dtexec):
    ssis.write("blue.dtsConfig", build_configuration_file({COLOUR: "blue"}))
    stored = [build_configuration(1, r"C:\blue.dtsConfig")]
    ssis.write(
        "Main.dtsx",
        build_package(
            build_note_task("say", "User::colour"), variables={"colour": ""}, configurations=stored
        ),
    )
    dtexec("/F", "Main.dtsx", "/Set", f"{COLOUR};red")
    assert ssis.notes == ["blue"]


def test_dtexec_sets_parameters_connections_and_nested_variables(ssis, dtexec):
    ssis.write("Project.params", build_project_parameters(site="north"))
    ssis.write("Child.dtsx", build_package(build_note_task("site", "$Project::site")))
    ssis.write("live.sql", "INSERT INTO notes VALUES ('live')")
    box = build_container("box", build_note_task("inner", "User::n"), variables={"n": 0})
    tasks = [
        build_package_task("call", "Child.dtsx"),
        build_note_task("day", "$Package::day"),
        box,
        build_sql_task("run", "file", data={"SqlStmtSourceType": "FileConnection"}),
    ]
    managers = [build_database_manager(), build_manager("file", "FILE", r"C:\test.sql")]
    ssis.write(
        "Main.dtsx",
        build_package(
            *tasks,
            edges=build_chain("call", "day", "box", "run"),
            parameters=[build_parameter("day")],
            managers=managers,
        ),
    )
    ssis.write("Sales.dtproj", "<Project/>")
    process = dtexec(
        "/Proj", "Sales.dtproj", "/Pack", "main.dtsx", "/Conn", rf"{make_guid('file')};C:\live.sql",
        "/Set", r"\Package.Variables[$Project::site];south", "/Set", r"\Package.Variables[$Package::day].Value;mon",
        "/Set", r"\Package\box.Variables[User::n].Value;5",
    )  # fmt: skip
    assert process.exit_code == 0, process.output
    assert ssis.notes == ["south", "mon", "5", "live"]


def test_checkpoint_options(ssis, dtexec):
    ssis.write(
        "Main.dtsx",
        build_package(build_note_task("a"), build_gated_task("b"), edges=build_chain("a", "b")),
    )
    restart = ["/F", "Main.dtsx", "/CheckF", "load.chk", "/CheckP", "on"]
    assert "there is no checkpoint file" in dtexec(*restart).output
    assert dtexec(*restart, "/Res", "ifPossible").exit_code == 1
    ssis.open_gate()
    assert dtexec(*restart).exit_code == 0
    assert ssis.notes == ["a", "open"]


def test_reporting_and_the_console_log(ssis, dtexec):
    assert "End Progress" in dtexec("/F", "Main.dtsx").output
    expected_text = dtexec(
        "/F", "Main.dtsx", "/Rep", "N", "/Cons", "NS;I;say", "/VLog", "all.log"
    ).output
    assert "Log:\n   Name: OnProgress\n   Source Name: say\nEnd Log\nDTExec" in expected_text
    assert "End Progress" not in expected_text
    assert "Source: Main" in ssis.read("all.log")


def test_isserver_runs_deployed_project(ssis, dtexec):
    ssis.write(
        "Sales/Main.dtsx",
        build_package(build_note_task("say", "$Package::day"), parameters=[build_parameter("day")]),
    )
    project = ssis.convert(ssis / "Sales")
    (project / "project.yaml").write_text(
        f"name: Sales\nenvironments: {{here: {{connections: {{dw: 'tsql+{ssis.url}'}}}}}}"
    )
    assert ssis.run_cli("deploy", project, "--env", "here", "--state", "s.db").returncode == 0
    options = [
        "/Par",
        "$Package::day(String);tue",
        "/Par",
        "$ServerOption::SYNCHRONIZED(Boolean);True",
        "--state",
        "s.db",
    ]
    assert dtexec("/ISServer", r"\SSISDB\Nightly\Sales\Main.dtsx", *options).exit_code == 0
    assert ssis.notes == ["tue"]


@pytest.mark.parametrize(
    ("arguments", "code", "expected_text"),
    [
        (["/F", "Gone.dtsx"], 4, "does not exist"),
        (["/F", "Scripted.dtsx"], 5, "name a Python stand-in"),
        (["/F", "Main.dtsx", "/VerifyBuild", "1;0;5"], 5, "VersionBuild is 4, not 5"),
        (
            ["/F", "Main.dtsx", "/Set", r"\Package.Variables[User::color].Value;x"],
            6,
            "did you mean 'User::colour'",
        ),
        (["/F", "Main.dtsx", "/Set", r"\Package\say.Colour;x"], 5, "unsupported property Colour"),
        (["/F", "Main.dtsx", "/Reportng", "E"], 6, "did you mean /Reporting"),
        (["/F", "Main.dtsx", "/DumpOnError"], 6, "/DumpOnError writes Windows debug dumps"),
        (["/F", "Main.dtsx", "/SQL", "Main"], 6, "give one of"),
        (["/F", "Main.dtsx", "/Par", "a;1"], 6, "needs /ISServer"),
        (["/ISServer", r"\a\b\c\d", "/Set", f"$Sensitive::{COLOUR};x"], 6, "sensitive: true"),
        (["/ISServer", r"\a\b\c\d", "/VerifyBuild", "1"], 6, "keeps no build or id"),
        (["/F", "Main.dtsx", "/He"], 0, "with dtexec's own options"),
        (["/F"], 6, "/File needs an argument"),
        (["/F", "Main.dtsx", "--colour"], 6, "No such option"),
    ],
)
def test_exit_codes(ssis, dtexec, arguments, code, expected_text):
    ssis.write("Scripted.dtsx", build_package(build_script_task("s")))
    process = dtexec(*arguments)
    assert (process.exit_code, ssis.notes) == (code, [])
    assert expected_text in process.output


def test_command_file_in_sql_agent_format(ssis, dtexec):
    line = rf'/FILE "\"C:\Main.dtsx\"" /SET "\"{COLOUR.lower()}\"";"\"a; b\"" /De -x /REPORTING E'
    ssis.write("job.txt", line.replace("user::", "User::").encode("utf-16"))
    assert dtexec("/Com", "job.txt").exit_code == 0
    assert ssis.notes == ["a; b"]


def test_dtexec_overrides_configuration_location(ssis, dtexec):
    ssis.write("blue.dtsConfig", build_configuration_file({COLOUR: "blue"}))
    stored = [build_configuration(1, r"C:\gone.dtsConfig")]
    ssis.write(
        "Main.dtsx",
        build_package(
            build_note_task("say", "User::colour"), variables={"colour": ""}, configurations=stored
        ),
    )
    dtexec(
        "/F",
        "Main.dtsx",
        "/Set",
        r"\Package.Configurations[settings].ConfigurationString;C:\blue.dtsConfig",
    )
    assert ssis.notes == ["blue"]


def test_password_resembling_option_is_not_printed(dtexec):
    process = dtexec("/F", "Main.dtsx", "/Decrypt", "--hidden")
    assert (process.exit_code, "hidden" in process.output) == (0, False)


def test_killed_run_resumes_with_its_overrides(ssis):
    die = "import os\ndef die(ctx):\n    if not (ctx.folder / 'died').exists():\n"
    ssis.write("steps.py", f"{die}        (ctx.folder / 'died').touch(); os.kill(os.getpid(), 9)")
    ssis.write("scripts.yaml", "Main/die: steps:die")
    tasks = [
        build_note_task("a", "User::colour"),
        build_script_task("die"),
        build_note_task("b", "User::colour"),
    ]
    ssis.write(
        "Main.dtsx",
        build_package(*tasks, edges=build_chain("a", "die", "b"), variables={"colour": ""}),
    )
    killed = ssis.run_cli("dtexec", "/F", "Main.dtsx", "/Set", f"{COLOUR};red", *ssis.options)
    assert (killed.returncode, ssis.run_cli("resume").returncode) == (-9, 0)
    assert ssis.notes == ["red", "red"]
