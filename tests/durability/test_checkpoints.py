"""`checkpoint`: a plain run that resumes by itself."""

import asyncio
import json

import pytest

from packtrain import Expr, Package, Runtime, Task
from packtrain.errors import RefusedError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "load.checkpoint"


@pytest.fixture
def package(call_recorder):
    """Five tasks, of which the third fails once."""
    flaky = call_recorder.create_failing_action(1)

    def build(name="load", **checkpoint):
        tasks = {
            "a": Task(call_recorder),
            "b": Task(set={"rows": "42"}, after=["a"]),
            "c": Task(flaky, after=["b"], fail_package_on_failure=True),
            "d": Task(call_recorder, after=["c"]),
        }
        keys = {"parameters": {"day": "monday"}, "variables": {"rows": 0}, "tasks": tasks}
        return Package(name=name, checkpoint=checkpoint or None, **keys)

    return build


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [({}, "acacd"), ({"usage": "never"}, "acacd"), ({"usage": "if_exists"}, "accd")],
)
async def test_automatic_resume_requires_checkpoint_setting(
    persistent_runtime, package, call_recorder, checkpoint, expected
):
    for status in ("failed", "succeeded"):
        assert (await persistent_runtime.run(package(**checkpoint))).status == status
    assert "".join(call_recorder.names) == expected


async def test_checkpoint_resumes_only_unfinished_run_with_same_parameters(
    persistent_runtime, package, call_recorder
):
    load = package(usage="if_exists")
    monday = await persistent_runtime.run(load)
    await persistent_runtime.run(load, parameters={"day": "tuesday"})
    assert (await persistent_runtime.run(load)).id == monday.id
    assert (await persistent_runtime.run(load)).id != monday.id
    assert "".join(call_recorder.names) == "ac" + "acd" + "cd" + "acd"


async def test_fresh_ignores_a_checkpoint(persistent_runtime, package, call_recorder, file):
    await persistent_runtime.run(package(usage="if_exists", file=file))
    await persistent_runtime.run(package(usage="if_exists", file=file), fresh=True)
    assert ("".join(call_recorder.names), file.exists()) == ("acacd", False)


async def test_checkpoint_file_is_retained_on_failure_and_deleted_on_success(
    persistent_runtime, package, call_recorder, file
):
    load = package(usage="if_exists", file=file)
    await persistent_runtime.run(load)
    saved = json.loads(file.read_text())
    assert (saved["finished"], saved["variables"]) == (["load/a", "load/b"], {"rows": 42})
    result = await persistent_runtime.run(load)
    assert (result.variables["rows"], "".join(call_recorder.names)) == (42, "accd")
    assert [path.name for path in file.parent.iterdir()] == ["state"]


async def test_checkpoint_file_exists_from_start_and_name_may_be_expression(
    persistent_runtime, tmp_path
):
    name = Expr('@folder + "/" + @stem + ".json"')
    package = Package(
        name="p",
        parameters={"folder": str(tmp_path)},
        variables={"stem": {"expr": "UPPER(@[System::PackageName])"}},
        checkpoint={"file": name},
        tasks={"look": Task(lambda ctx: (tmp_path / "P.json").stat())},
    )
    assert (await persistent_runtime.run(package)).status == "succeeded"


async def test_checkpoint_file_deletion_restarts_package(
    persistent_runtime, package, call_recorder, file
):
    await persistent_runtime.run(package(usage="if_exists", file=file))
    file.unlink()
    await persistent_runtime.run(package(usage="if_exists", file=file))
    assert "".join(call_recorder.names) == "acacd"


@pytest.mark.parametrize("has_file", [True, False])
async def test_checkpoint_always_rejects_start_without_checkpoint(
    persistent_runtime, package, call_recorder, file, has_file
):
    load = package(usage="always", file=file if has_file else None)
    with pytest.raises(RefusedError, match="usage is 'always'"):
        await persistent_runtime.run(load)
    await persistent_runtime.run(load, fresh=True)
    assert (await persistent_runtime.run(load)).status == "succeeded"
    assert "".join(call_recorder.names) == "accd"


async def test_checkpoint_file_is_read_only_without_save(
    persistent_runtime, package, call_recorder, file
):
    await persistent_runtime.run(package(usage="never", file=file))
    before = file.read_bytes()
    await persistent_runtime.run(package(usage="if_exists", file=file, save=False))
    assert ("".join(call_recorder.names), file.read_bytes()) == ("accd", before)
    file.unlink()
    broken = Package(
        name="p",
        checkpoint={"file": file, "save": False},
        tasks={"t": Task(call_recorder.create_failing_action(1))},
    )
    assert ((await persistent_runtime.run(broken)).status, file.exists()) == ("failed", False)


@pytest.mark.parametrize("states", [(None, None), ("here.db", "there.db"), ("here.db", None)])
async def test_checkpoint_file_is_used_when_journal_lacks_run(package, call_recorder, file, states):
    for state in states:
        async with Runtime(state=state and file.with_name(state)) as runtime:
            result = await runtime.run(package(usage="if_exists", file=file))
    assert (result.variables["rows"], "".join(call_recorder.names)) == (42, "accd")


async def test_checkpoint_parameter_mismatch_names_difference(persistent_runtime, package, file):
    await persistent_runtime.run(package(usage="if_exists", file=file))
    with pytest.raises(RefusedError, match="day was 'monday' and is now 'tuesday'"):
        await persistent_runtime.run(
            package(usage="if_exists", file=file), parameters={"day": "tuesday"}, force=True
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "another package, other"),
        ('{"packtrain_checkpoint": 99}', "newer packtrain"),
        ('{"packtrain_checkpoint": 1}', "damaged"),
        ('{"someone": "else"}', "not a checkpoint file"),
        ("<xml/>", "cannot be read"),
    ],
)
async def test_unrecognized_checkpoint_file_is_not_modified(
    persistent_runtime, package, file, content, message
):
    await persistent_runtime.run(package(name="other", file=file))
    file.write_text(content := content or file.read_text())
    with pytest.raises(RefusedError, match=message):
        await persistent_runtime.run(package(file=file), fresh=True)
    assert file.read_text() == content


@pytest.mark.parametrize("has_file", [True, False])
async def test_checkpoint_cannot_be_shared_by_two_runs(tmp_path, file, has_file):
    checkpoint = {"usage": "if_exists", "file": file if has_file else None}
    package = Package(name="p", checkpoint=checkpoint, tasks={"t": Task(wait="1h")})
    async with Runtime(state=tmp_path / "s.db") as one, Runtime(state=tmp_path / "s.db") as other:
        outcomes = await asyncio.gather(
            one.start(package), other.start(package), return_exceptions=True
        )
    owner, rejection = sorted(outcomes, key=lambda outcome: isinstance(outcome, Exception))
    assert f"in use by run {owner.id}" in str(rejection)
