"""No secret reaches output, history or the process list."""

import json
from urllib.parse import quote, quote_plus

import pytest

from packtrain import Expr, Package, Runtime, Task
from packtrain.errors import RefusedError

SECRET = "p@ss/w0rd:+ 'é\"%&\\x"

STEPS = """
    import os, pathlib, urllib.parse

    def leak(ctx):
        secret = ctx.parameters["key"]
        for file in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
            try:
                assert b"w0rd" not in file.read_bytes().lower(), "in the process list"
            except OSError:
                pass
        print("printed", secret)
        ctx.log.info(f"logged {secret!r}", field={"deep": [urllib.parse.quote_plus(secret)]})
        ctx.variables["copy"] = f"<{secret}>"
        if not ctx.locate("fixed").exists():
            raise ValueError(f"bad key {secret}")
        ctx.locate("fixed").write_text(ctx.variables["loud"])
"""
CHILD = """
    parameters: {key: {type: string, sensitive: true}}
    tasks: {leak: {python: "steps:leak"}}
"""
MAIN = """
    parameters:
      password: {type: string, sensitive: true, env: DW_PASSWORD}
      encoded: {type: string, sensitive: true, env: DW_ENCODED}
    variables: {loud: "", copy: "", n: 0}
    checkpoint: {file: main.checkpoint}
    connections:
      dw: {expr: '"postgresql://etl:" + @encoded + "@127.0.0.1:PORT/NAME"'}
    tasks:
      derive: {set: {loud: 'UPPER(@password)'}}
      store:
        after: [derive]
        sql: {connection: dw, query: "CREATE TABLE t AS SELECT 1 AS n"}
      bad_sql:
        after: [store]
        allow_failure: true
        sql: {connection: dw, query: "SELECT CAST(? AS int)", parameters: [{expr: "@loud"}]}
      bad_cast: {after: [derive], allow_failure: true, set: {n: "(DT_I4)RIGHT(@password, 15)"}}
      echo: {process: {command: [printenv, KEY], env: {KEY: {expr: "@password"}}}}
      call:
        after: [store]
        package: {name: child, executor: process, parameters: {key: {expr: "@password"}}}
"""


def test_secret_is_never_exposed_and_is_available_on_resume(
    project_directory, postgres, monkeypatch
):
    name = postgres.create_database()
    with postgres.connect(name) as connection:
        connection.execute(f"CREATE ROLE etl LOGIN SUPERUSER PASSWORD $x${SECRET}$x$")
    project_directory.write("steps.py", STEPS)
    project_directory.write("child.yaml", CHILD)
    project_directory.write(
        "main.yaml", MAIN.replace("PORT", str(postgres.port)).replace("NAME", name)
    )
    monkeypatch.setenv("DW_PASSWORD", SECRET)
    monkeypatch.setenv("DW_ENCODED", quote(SECRET, safe=""))
    failed = project_directory.run_cli("run", "main.yaml")
    monkeypatch.delenv("DW_PASSWORD")
    monkeypatch.delenv("DW_ENCODED")
    assert "Cause: ValueError: bad key ***" in failed.stdout
    assert "printed ***" in failed.stdout
    commands = [
        "resume --json",
        "runs",
        "show",
        "show --json",
        "logs",
        "checkpoint main.checkpoint",
    ]
    printed = [failed, *(project_directory.run_cli(*command.split()) for command in commands)]
    stored = [
        path
        for path in project_directory.path.rglob("*")
        if path.is_file() and "state.db" in path.name
    ]
    everything = "".join(process.stdout + process.stderr for process in printed).encode()
    everything += b"".join(
        path.read_bytes() for path in [*stored, project_directory / "main.checkpoint"]
    )
    assert b"w0rd" not in everything.lower()
    project_directory.write("fixed", "")
    assert project_directory.run_cli("resume").returncode == 0
    assert project_directory.read("fixed") == SECRET.upper()


@pytest.mark.parametrize("encode", [quote, quote_plus, json.dumps, repr, lambda s: s.encode()])
async def test_secret_is_masked_in_common_encodings(runtime, encode):
    def leak_secret(ctx):
        raise ValueError(encode(ctx.parameters["key"]))

    parameters = {"key": {"default": SECRET, "sensitive": True}}
    result = await runtime.run(
        Package(name="p", parameters=parameters, tasks={"t": Task(leak_secret)})
    )
    assert "w0rd" not in result.error.message + result.error.traceback


def test_password_in_a_url_is_a_secret_without_being_declared(project_directory):
    project_directory.write(
        "p.yaml", "parameters: {url: ''}\ntasks: {t: {set: {n: '(DT_I4)@url'}}}\nvariables: {n: 0}"
    )
    url = "postgresql://etl:s3cr3t@127.0.0.1/dw"
    failed = project_directory.run_cli(
        "run", "p.yaml", "--json", "-p", f"url={url}", "--connection", f"dw={url}"
    )
    assert (failed.returncode, "s3cr3t" in failed.stdout) == (1, False)
    assert b"s3cr3t" not in (project_directory / ".packtrain/state.db").read_bytes()


async def test_secret_of_the_wrong_type_is_not_echoed(runtime):
    package = Package(name="p", parameters={"pin": {"type": "int", "sensitive": True}})
    with pytest.raises(RefusedError, match=r"^cannot set pin: the value is not a valid int$"):
        await runtime.run(package, parameters={"pin": "12x4"})


async def test_corrected_secret_is_used_and_missing_secret_is_requested(tmp_path):
    child = Package(
        name="child",
        parameters={"key": {"sensitive": True}},
        tasks={"t": Task(lambda ctx: {"right": 1}[ctx.parameters["key"]])},
    )
    call = Task(package={"name": child, "parameters": {"key": Expr("@key")}})
    package = Package(
        name="p", parameters={"key": {"sensitive": True, "required": True}}, tasks={"c": call}
    )
    async with Runtime(state=tmp_path / "state.db") as runtime:
        await runtime.run(package, parameters={"key": "wrong"})
    (tmp_path / "state.db-key").unlink()
    async with Runtime(state=tmp_path / "state.db") as runtime:
        with pytest.raises(RefusedError, match="'key' was not kept"):
            await runtime.resume(None, package)
        assert (
            await runtime.resume(None, package, parameters={"key": "right"})
        ).status == "succeeded"


CALLER = """
    parameters: {{key: {{default: "{password}", sensitive: true}}}}
    variables: {{n: 0}}
    tasks: {{call: {{package: {{name: locked, password: {{expr: "@key"}}, executor: {executor}}}}}}}
"""


async def test_protected_package_opens_only_with_its_password(project_directory, monkeypatch):
    source = "variables: {n: {value: 0, inherit: true}}\ntasks: {hidden_name: {set: {n: '7'}}}\n"
    file = project_directory.write("locked.yaml", source)
    assert project_directory.run_cli("protect", file, input="sésame\n").returncode == 0
    locked = file.read_bytes()
    assert b"hidden_name" not in locked
    for executor in ("coroutine", "process"):
        result = await project_directory.expect_success(
            CALLER.format(password="sésame", executor=executor)
        )
        assert result.variables["n"] == 7
    assert "wrong password for" in await project_directory.expect_failure(
        CALLER.format(password="nope", executor="coroutine")
    )
    assert "is protected" in project_directory.run_cli("run", file).stderr
    monkeypatch.setenv("PACKTRAIN_PASSWORD", "sésame")
    for spoilt, message in [
        (locked[:-9] + b"AAAAAAA=\n", "damaged or was altered"),
        (locked.replace(b" 17 8 1 ", b" 29 8 1 "), "damaged or was altered"),
        (locked.replace(b"protected 1", b"protected 2"), "newer packtrain"),
    ]:
        file.write_bytes(spoilt)
        assert message in await project_directory.expect_failure("tasks: {call: {package: locked}}")
    file.write_bytes(locked.replace(b"\n", b"\r\n"))
    assert project_directory.run_cli("protect", "--remove", file).returncode == 0
    assert file.read_text() == source


async def test_secret_is_excluded_from_keys_counts_and_file_names(tmp_path):
    async def propagate_secret(ctx):
        key = ctx.parameters["key"]
        ctx.variables["seen"] = {key: 1}
        ctx.progress({key: 1})
        await ctx.stage_file(tmp_path / "out" / key)

    parameters = {"key": {"default": "hunter2", "sensitive": True}}
    async with Runtime(state=tmp_path / "state.db") as runtime:
        await runtime.run(
            Package(
                name="p",
                parameters=parameters,
                variables={"seen": []},
                tasks={"t": Task(propagate_secret)},
            )
        )
    assert (tmp_path / "out/hunter2").exists()
    assert b"hunter2" not in (tmp_path / "state.db").read_bytes()


async def test_hidden_connection_setting_is_secret(project_directory, monkeypatch):
    project_directory.write("site/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
    project_directory.write(
        "site/acme-1.dist-info/entry_points.txt", "[packtrain.connections]\nacme = acme_store:Store"
    )
    plugin = """
        from pydantic import Field
        from packtrain import Connection

        class Store(Connection):
            api_key: str = Field(repr=False)
    """
    project_directory.write("site/acme_store.py", plugin)
    monkeypatch.syspath_prepend(project_directory / "site")
    await project_directory.expect_success("""
        connections: {store: {url: "acme://shop", api_key: hunter2}}
        tasks: {t: {process: [sh, -c, "echo key hunter$((1 + 1))"]}}
    """)
    assert project_directory.log == ["key ***"]


async def test_secrets_with_common_prefix_are_fully_masked(project_directory):
    await project_directory.expect_success("""
        parameters: {key: {default: hunter2, sensitive: true}}
        tasks:
          each:
            foreach:
              items: [a, abc, b]
              tasks: {t: {process: [echo, {expr: 'UPPER(@key + @item)'}]}}
    """)
    warned = [line for line in project_directory.log if "process list" in line]
    assert ([line for line in project_directory.log if line not in warned], bool(warned)) == (
        ["***"] * 3,
        True,
    )
