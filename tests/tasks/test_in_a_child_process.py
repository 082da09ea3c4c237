import pytest

from support.servers import HOST, ftp_server, sftp_server, smtp_server, web_server


@pytest.mark.parametrize("executor", ["process", "dask"], indirect=True)
async def test_built_in_tasks_run_in_child_process(project_directory, executor):
    (remote_directory := project_directory / "far").mkdir()
    project_directory.write("steps.py", "def fail(ctx): raise ValueError(ctx.variables['text'])")
    project_directory.write(
        "child.yaml",
        """
        variables: {text: ""}
        order: serial
        tasks:
          get: {http: {connection: web, to: a.txt}}
          late: {after: [get], wait: {file: a.txt, stable_for: 0}}
          move: {after: [late], file: {move: a.txt, to: out/}}
          up: {after: [move], transfer: {connection: ftp, upload: out/*, to: in/}}
          down: {after: [up], transfer: {connection: sftp, download: in/*, to: back/}}
          read: {after: [down], process: {command: [cat, back/a.txt], stdout: text}}
          more: {after: [read], set: {text: '@text + "!"'}}
          tell:
            after: [more]
            mail: {connection: mail, from: a@a.example, to: b@a.example, subject: {expr: "@text"}}
          fail: {after: [tell], python: "steps:fail"}
    """,
    )
    async with (
        web_server() as site,
        ftp_server(remote_directory) as ftp,
        sftp_server(remote_directory) as sftp,
        smtp_server() as mailbox,
    ):
        mail = {"url": f"smtp://{HOST}:{mailbox.port}", "tls": "none"}
        result = await project_directory.run(
            f"tasks: {{child: {{package: {{file: child.yaml, executor: {executor}}}}}}}",
            connections={"web": site.url, "ftp": ftp, "sftp": sftp, "mail": mail},
        )
    assert result.error.message == "ValueError: ok!"
    assert result.error.traceback.count("File ") == 1
    assert [message["Subject"] for message in mailbox.messages] == ["ok!"]
