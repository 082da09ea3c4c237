"""A loop that sets variables from outside it, through retries, resumes and transactions."""

import pytest

from packtrain import Expr, Foreach, Package, Runtime, Sequence, Task


def create_recorder(seen, fail_once_at=None):
    failing = [fail_once_at]

    async def record_call(ctx):
        seen.append(value := ctx.variables["v"])
        if value in failing:
            failing.clear()
            raise RuntimeError("not yet")

    return record_call


def build_uppercase_loop(note, items="abc", **keys):
    tasks = {"shout": Task(set={"v": "UPPER(@v)"}), "note": Task(note, after="shout")}
    return Task(Foreach(items=list(items), into={"v": 0}, tasks=tasks), **keys)


async def finish(persistent_runtime, by, loop, **keys):
    around = Task(Sequence(tasks={"loop": loop}), retries=int(by == "retry"))
    package = Package(name="p", variables={"v": ""}, tasks={"around": around}, **keys)
    result = await persistent_runtime.run(package)
    return result if by == "retry" else await persistent_runtime.resume()


by_either = pytest.mark.parametrize("by", ["retry", "resume"])


@by_either
async def test_pass_resumes_with_item_modified_by_its_tasks(persistent_runtime, by):
    result = await finish(
        persistent_runtime, by, build_uppercase_loop(create_recorder(seen := [], "B"))
    )
    assert ("".join(seen), result.variables["v"]) == ("ABBC", "C")


@by_either
async def test_earlier_pass_runs_again_with_its_own_item(persistent_runtime, by):
    result = await finish(
        persistent_runtime, by, build_uppercase_loop(create_recorder(seen := [], "A"), max_errors=0)
    )
    assert ("".join(seen), result.variables["v"]) == ("ABCA", "C")


@by_either
async def test_earlier_pass_finds_its_item_though_no_task_wrote_it(persistent_runtime, by):
    body = {"note": Task(create_recorder(seen := [], "a"))}
    loop = Task(Foreach(items=list("abc"), into={"v": 0}, tasks=body), max_errors=0)
    result = await finish(persistent_runtime, by, loop)
    assert ("".join(seen), result.variables["v"]) == ("abca", "c")


@by_either
async def test_rolled_back_loop_starts_again(persistent_runtime, by):
    loop = build_uppercase_loop(create_recorder(seen := [], "B"), transaction="required")
    result = await finish(persistent_runtime, by, loop)
    assert ("".join(seen), result.variables["v"]) == ("ABABC", "C")


async def test_loop_retry_inside_transaction_continues_with_same_values(persistent_runtime):
    loop = build_uppercase_loop(create_recorder(seen := [], "B"))
    result = await finish(persistent_runtime, "retry", loop, transaction="required")
    assert ("".join(seen), result.variables["v"]) == ("ABBC", "C")


async def test_earlier_pass_in_a_transaction_runs_again_with_its_own_item(persistent_runtime):
    body = {"note": Task(create_recorder(seen := [], "a"))}
    loop = Task(Foreach(items=list("abc"), into={"v": 0}, tasks=body), max_errors=0)
    result = await finish(persistent_runtime, "retry", loop, transaction="required")
    assert ("".join(seen), result.variables["v"]) == ("abca", "c")


async def test_list_corrected_before_any_work_yields_new_items(persistent_runtime):
    def build_package(items):
        loop = Task(Foreach(items=items, into={"v": 0}, tasks={"note": Task(note)}))
        return Package(name="p", variables={"v": ""}, tasks={"loop": loop})

    note = create_recorder(seen := [], "a")
    failed = await persistent_runtime.run(build_package(["a"]))
    assert (await persistent_runtime.resume(failed.id, build_package(["b"]))).variables["v"] == "b"
    assert seen == ["a", "b"]


async def test_unserializable_items_are_enumerated_again(tmp_path):
    first, second = object(), object()
    body = {"note": Task(create_recorder(seen := [], second))}
    loop = Task(Foreach(items=lambda ctx: [first, second], into={"v": 0}, tasks=body))
    package = Package(name="p", variables={"v": {"type": "object"}}, tasks={"loop": loop})
    async with Runtime(state=tmp_path / "state.db") as runtime:
        await runtime.run(package)
        assert (await runtime.resume()).variables["v"] is second
    assert seen == [first, second, second]


async def test_item_conversion_error_fails_loop_and_sets_nothing(runtime):
    loop = Task(Foreach(items=[["a", 1], ["b", "x"]], into={"v": 0, "n": 1}, tasks={}))
    result = await runtime.run(Package(name="p", variables={"v": "", "n": 0}, tasks={"l": loop}))
    assert ("cannot set n" in result.error.message, result.variables) == (True, {"v": "a", "n": 1})


async def test_secret_item_stays_out_of_the_state_file(persistent_runtime, tmp_path):
    loop = Task(Foreach(items=[Expr("@key")], into={"v": 0}, tasks={}))
    secret = {"key": {"default": "hunter2", "sensitive": True}}
    await persistent_runtime.run(
        Package(name="p", parameters=secret, variables={"v": ""}, tasks={"l": loop})
    )
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.glob("state/state.db*l"))
