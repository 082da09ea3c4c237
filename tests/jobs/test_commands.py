"""The commands that operate deployed projects and their jobs."""

import json
import socket

import pytest
from click.testing import CliRunner

from packtrain.cli.group import commands
from support.servers import HOST

GATE = {"t": {"python": "steps:gate"}}
ENVIRONMENTS = {
    "parameters": {"stage": "dev"},
    "environments": {name: {"parameters": {"stage": name}} for name in ("prod", "test")},
}


@pytest.fixture
def cli(project_directory, monkeypatch):
    """Invoke a command in this process, which is faster, and return its output."""
    monkeypatch.chdir(project_directory.path)

    def call(line, code=0):
        result = CliRunner().invoke(commands, line.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    call.json = lambda line: json.loads(call(f"{line} --json"))
    return call


def test_deploy_changes_environment_only_on_request(project, cli, monkeypatch):
    def run_deployed_job():
        cli("run catalog:dw nightly")
        return project.notes()[-1]

    project(**ENVIRONMENTS)
    cli("deploy")
    cli("deploy --env prod")
    project(job={"description": "edited"}, **ENVIRONMENTS)
    monkeypatch.setenv("PACKTRAIN_ENV", "test")
    assert "Version 3 of dw is deployed, for the environment prod" in cli("deploy")
    assert "has the environment none, but version 3 has prod" in cli("rollback --to 1", 2)
    cli("undeploy")
    cli("deploy")
    assert run_deployed_job() == "t prod"
    cli("deploy --no-env")
    assert run_deployed_job() == "t dev"
    cli("rollback --force")
    assert run_deployed_job() == "t prod"
    project()
    assert "unknown environment 'prod'" in cli("deploy", 2)


def test_resume_warns_about_undeployed_changes(project, cli):
    project(GATE)
    cli("deploy")
    assert "not deployed" not in cli("run catalog:dw", 1)
    project()
    output = cli("resume", 1)
    assert "Using deployed version 1 of dw" in output
    assert "has changes that are not deployed" in output
    cli("deploy")
    assert "not deployed" not in cli("resume")
    assert "dw/nightly, deployed version 2" in cli("show")


def test_commands_distinguish_projects_in_one_state_file(project, project_directory, cli):
    project(GATE, {"after_failure": "hold", "schedules": {"at": "02:30"}})
    project_directory.write(
        "hr/project.yaml", "jobs: {nightly: {package: p, schedules: {every: 1h}}}"
    )
    project_directory.write("hr/packages/p.yaml", "tasks: {t: {wait: 0}}")
    cli("deploy")
    assert "has not been deployed" in cli("undeploy hr --state .packtrain/state.db", 2)
    cli("deploy hr --state .packtrain/state.db")
    cli("run catalog:dw", 1)
    cli("run catalog:hr")
    assert [line.split()[1:3] for line in cli("runs").splitlines()[1:]] == [
        ["hr", "nightly"],
        ["dw", "nightly"],
    ]
    assert [run["project"] for run in cli.json("runs --job nightly --status failed")] == ["dw"]
    assert cli.json("runs --project hr --status failed") == []

    project_directory.write("project.yaml", "half: [written")
    assert cli("pause hr nightly") == "hr/nightly is paused\n"
    assert "did you mean 'nightly'" in cli("pause nighty", 2)
    assert "dw/nightly is muted until 20" in cli("mute nightly --for 1d")
    _, on_hold_row, paused_row = cli("jobs").splitlines()
    assert ("on hold" in on_hold_row, "paused" in paused_row) == (True, True)
    cli("unpause hr nightly")
    (job,) = cli.json("jobs hr")
    assert (job["paused"], job["on_hold"], bool(job["next_firing"])) == (False, False, True)

    cli("undeploy hr")
    assert [job["project"] for job in cli.json("jobs")] == ["dw"]
    assert "unknown deployed project 'hr'" in cli("run catalog:hr", 2)
    cli("rollback hr --to 1")
    assert len(cli.json("jobs")) == 2


def test_bare_name_resolves_inside_a_project(project, project_directory, cli, monkeypatch):
    project(job={"schedules": {"at": "02:30"}})
    (project_directory / "load").mkdir()
    for line in ("run nightly", "run load", "run packages/load"):
        cli(line)
    assert [run["job"] for run in cli.json("runs")] == [None, None, "nightly"]
    assert "did you mean 'nightly'" in cli("run nighty", 2)
    assert "does not exist" in cli("run nightly.yaml", 2)
    assert "warning: dw is not deployed to" in cli("pause nightly")
    cli("deploy")
    monkeypatch.chdir(project_directory / "packages")
    for command in ("validate", "graph", "schedule"):
        assert cli(f"{command} nightly") == cli(f"{command} catalog:dw nightly")
    assert "Firings of nightly" in cli("schedule ..")
    assert "unknown task 'tt'; did you mean 't'?" in cli("logs --task tt", 2)
    assert cli("logs --task t --level error") == ""


def test_delay_validation_applies_to_called_packages(project, project_directory, cli):
    project_directory.write("packages/child.yaml", "tasks: {call: {package: a_grandchild}}")
    project_directory.write("packages/a_grandchild.yaml", "tasks: {t: {process: [./made-later]}}")
    project({"c": {"package": "child"}})
    assert "made-later" in cli("validate", 1)
    assert "A run will fail if" in cli("deploy")
    project({"c": {"package": "child", "delay_validation": True}})
    assert cli("validate") == "valid\n"
    project_directory.write("packages/child.yaml", "tasks: {t: {set: {nothing: '1'}}}")
    assert cli("deploy", 2).endswith("nothing was deployed\n")


def test_serve_deploys_nothing_if_it_cannot_listen(project, project_directory):
    project()
    with socket.create_server((HOST, 0)) as listener:
        process = project_directory.run_cli("serve", "--port", listener.getsockname()[1])
    assert ("cannot listen" in process.stderr, process.stdout) == (True, "")
