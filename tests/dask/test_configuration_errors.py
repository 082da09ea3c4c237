"""Configuration errors that validation rejects, and secrets that must not reach the cluster."""

import socket
import sys

import pytest
from pydantic import ValidationError

from packtrain import Child, Expr, Package, Project, Runtime, Task
from packtrain_dask.executor import DaskExecutor
from support.cluster import create_certificates, dask_cluster

MAIN = "tasks: {first: {wait: 0}, call: {after: [first], package: {name: child, executor: dask}}}"
CHILD = "tasks: {t: {wait: 0}}"


@pytest.mark.parametrize(
    ("owner", "call", "child", "is_rejected"),
    [
        ("required", "", "supported", True),
        ("required", "", "required", True),
        ("required", "delay_validation: true, ", "supported", True),
        ("supported", "transaction: required, ", "supported", True),
        ("required", "transaction: not_supported, ", "required", False),
        ("required", "", "not_supported", False),
        ("supported", "", "required", False),
    ],
)
async def test_dask_child_cannot_join_callers_transaction(
    write_project, runtime, owner, call, child, is_rejected
):
    target = write_project(
        f"transaction: {owner}\n" + MAIN.replace("package:", f"{call}package:"),
        f"transaction: {child}\n{CHILD}",
    )
    result = await runtime.run(target)
    assert result.status == ("failed" if is_rejected else "succeeded")
    if is_rejected:
        assert "cannot join the transaction of main" in result.error.message
        assert bool(await runtime.validate(target, offline=True)) == ("delay" not in call)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"address": "tcp://scheduler.example:8786"}, "not on loopback"),
        ({"address": "tcp://127.0.0.1.example:8786"}, "not on loopback"),
        ({"address": "tcp://192.0.2.1:8786"}, "not on loopback"),
        ({"address": "tls://scheduler.example:8786"}, "needs 'tls'"),
        (
            {"address": "tcp://localhost:1", "tls": {"ca": "a", "certificate": "b"}},
            "begin with tls",
        ),
        ({"address": "scheduler.example:8786"}, "tls://host:port"),
        ({"address": "tcp://[::1]:8786"}, None),
        ({"address": "tcp://scheduler.example:8786", "allow_unencrypted": True}, None),
    ],
)
def test_settings_require_tls_except_on_loopback(settings, expected_error):
    """Only the settings are validated; nothing connects."""
    if expected_error:
        with pytest.raises(ValidationError, match=expected_error):
            DaskExecutor(**settings)
    else:
        assert DaskExecutor(**settings).address == settings["address"]


async def test_mutual_tls_accepts_only_the_clusters_certificates(tmp_path):
    trusted = create_certificates(tmp_path / "trusted")
    untrusted = create_certificates(tmp_path / "untrusted")
    child = Package(name="child", tasks={"t": Task(set={"n": "7"})})
    main = Package(name="p", variables={"n": 0}, tasks={"c": Task(Child(child, executor="dask"))})

    async def run_with(**settings):
        executors = {"dask": {"address": cluster.address, "connect_timeout": 1} | settings}
        async with Runtime() as runtime:
            return await runtime.run(
                Project(name="x", folder=tmp_path, executors=executors, packages=[main])
            )

    with dask_cluster(tmp_path / "cluster", 1, trusted) as cluster:
        relative = {name: f"trusted/{name}.pem" for name in trusted}
        assert (await run_with(tls=relative, connect_timeout=30)).variables["n"] == 7
        for settings, expected_error in [
            ({"tls": untrusted | {"ca": trusted["ca"]}}, "cannot connect"),
            ({"tls": trusted | {"ca": untrusted["ca"]}}, "CERTIFICATE_VERIFY_FAILED"),
            ({"address": cluster.address.replace("tls", "tcp")}, "cannot connect"),
            ({"tls": trusted | {"key": "missing.pem"}}, "cannot load the TLS files"),
        ]:
            assert expected_error in (await run_with(**settings)).error.message


async def test_unreachable_scheduler_fails_validation(write_project, runtime):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        target = write_project(MAIN, CHILD, address=address, connect_timeout="100ms")
        assert await runtime.validate(target, offline=True) == []
        result = await runtime.run(target)
    assert f"cannot connect to the Dask scheduler at {address}" in result.error.message
    assert "main/first" not in result.tasks


async def test_validation_reports_missing_address_or_extra(
    write_project, project_directory, runtime, monkeypatch
):
    project_directory.write("standalone/child.yaml", CHILD)
    (problem,) = await runtime.validate(project_directory.write("standalone/main.yaml", MAIN))
    assert problem.message.startswith("executors.dask of the project")
    assert "address" in problem.message
    monkeypatch.setitem(sys.modules, "distributed", None)
    (problem,) = await runtime.validate(write_project(MAIN, CHILD))
    assert problem.message == "executor: dask needs an extra: pip install 'packtrain[dask]'"


async def test_version_mismatch_fails_only_the_calling_task(write_project, runtime, monkeypatch):
    monkeypatch.setattr(
        "packtrain_dask.client.cluster.get_versions", lambda: "packtrain 0 on Python 2.7"
    )
    after = "  then: {after: [{task: call, outcome: failure}], wait: 0}"
    main = f"tasks:\n  call: {{package: {{name: child, executor: dask}}}}\n{after}"
    result = await runtime.run(write_project(main, CHILD))
    assert result.error.message.endswith("but the parent has packtrain 0 on Python 2.7")
    assert result.tasks["then"].status == "succeeded"


async def test_secrets_do_not_reach_dask(runtime, cluster, dask_by_default):
    def leak_secret(ctx):
        print(key := ctx.parameters["key"])
        raise ValueError(key)

    def dump_scheduler_state(dask_scheduler):
        return repr([dask_scheduler.get_events(), dask_scheduler.transition_log])

    secret = {"key": {"default": "hunter2-" + "secret", "sensitive": True}}
    child = Package(
        name="child", parameters={"key": {"sensitive": True}}, tasks={"t": Task(leak_secret)}
    )
    call = Task(Child(child, executor="dask", parameters={"key": Expr("@key")}))
    run = await runtime.start(Package(name="p", parameters=secret, tasks={"call": call}))
    run_events = repr([event async for event in run.events()])
    assert (await run.wait()).error.message == "ValueError: ***"
    async with cluster.open_client() as client:
        scheduler_state = await client.run_on_scheduler(dump_scheduler_state)
    assert "packtrain-" in scheduler_state
    files = b"".join(file.read_bytes() for file in cluster.directory.rglob("*") if file.is_file())
    assert "hunter2-secret" not in run_events + scheduler_state + files.decode(errors="replace")
