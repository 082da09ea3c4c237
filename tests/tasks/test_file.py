import asyncio
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import DefinitionError


@pytest.fixture
def other_file_system(tmp_path):
    """A directory on another file system."""
    memory = Path("/dev/shm")
    if not memory.is_dir() or memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir=memory) as name:
        yield Path(name)


@pytest.mark.parametrize(
    ("task", "added", "removed"),
    [
        ({"copy": "in/a.csv", "to": "out/"}, {"out/a.csv": "a"}, []),
        ({"copy": "in/a.csv", "to": "out/deep/z.csv"}, {"out/deep/z.csv": "a"}, []),
        ({"copy": "in/a.csv", "to": "in/sub"}, {"in/sub/a.csv": "a"}, []),
        ({"copy": "in/sub", "to": "out"}, {"out/c.csv": "c"}, []),
        ({"copy": "in/sub", "to": "out/"}, {"out/sub/c.csv": "c"}, []),
        ({"copy": "in/*/", "to": "out"}, {"out/sub/c.csv": "c"}, []),
        ({"copy": "in/b[1].*", "to": "out"}, {"out/b[1].txt": "b"}, []),
        ({"move": "in/a.csv", "to": "."}, {"a.csv": "a"}, ["in/a.csv"]),
        ({"move": "in/?.csv", "to": "out"}, {"out/a.csv": "a"}, ["in/a.csv"]),
        ({"move": "in/sub", "to": "out"}, {"out/c.csv": "c"}, ["in/sub/c.csv"]),
        ({"move": "in/*.xml", "to": "out", "missing_ok": True}, {}, []),
        ({"rename": "in/a.csv", "to": "z.csv"}, {"in/z.csv": "a"}, ["in/a.csv"]),
        ({"rename": "in/a.csv", "to": "out/z.csv"}, {"out/z.csv": "a"}, ["in/a.csv"]),
        ({"rename": "in/sub", "to": "bus"}, {"in/bus/c.csv": "c"}, ["in/sub/c.csv"]),
        ({"delete": "in/*"}, {}, ["in/a.csv", "in/b[1].txt"]),
        ({"delete": "in/sub"}, {}, ["in/sub/c.csv"]),
        ({"delete": "never/there"}, {}, []),
        ({"clear": "in"}, {}, ["in/a.csv", "in/b[1].txt", "in/.hidden", "in/sub/c.csv"]),
        ({"clear": "never", "missing_ok": True}, {}, []),
        ({"make_folder": "in"}, {}, []),
    ],
    ids=str,
)
async def test_file_operations_produce_expected_tree(project_directory, task, added, removed):
    files = {"in/a.csv": "a", "in/b[1].txt": "b", "in/.hidden": "h", "in/sub/c.csv": "c"}
    for name, text in files.items():
        project_directory.write(name, text)
    await project_directory.run_task("file", task)
    assert (
        project_directory.read_tree()
        == {name: files[name] for name in files.keys() - removed} | added
    )
    assert (project_directory / "in").is_dir()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"move": "in/z.csv", "to": "out/"}, "z.csv does not exist; if an earlier task"),
        ({"copy": "in/*.xml", "to": "out/"}, "nothing matches"),
        ({"copy": "ni/*.csv", "to": "out/"}, "ni does not exist"),
        ({"copy": "*/a.csv", "to": "out/"}, "only the last name"),
        ({"copy": "in/a.csv", "to": "out/*.csv"}, "takes no wildcards"),
        ({"rename": "in/*.csv", "to": "b.csv"}, "takes no wildcards"),
        ({"move": "in/a.csv", "to": "in/../in/", "overwrite": True}, "are the same"),
        ({"copy": "in", "to": "in/inner"}, "inside the other"),
        ({"move": "in/a.csv", "to": "in/a.csv/b"}, "a file is in the way of a directory"),
        ({"copy": "in", "to": "main.yaml", "overwrite": True}, "only one is a directory"),
        ({"clear": "in/a.csv"}, "it is a file"),
        ({"clear": "out"}, "out does not exist"),
        ({"make_folder": "in/a.csv"}, "it is a file"),
    ],
    ids=str,
)
async def test_rejected_operation_changes_nothing(project_directory, task, message):
    project_directory.write("in/a.csv", "a")
    assert message in await project_directory.expect_task_failure("file", task)
    assert project_directory.read_tree() == {"in/a.csv": "a"}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({}, "expected one of copy, move"),
        ({"copy": "a"}, "missing key 'to'"),
        ({"copy": "a", "delete": "a"}, "'copy' and 'delete' cannot"),
        ({"delete": "a", "to": "b"}, "'to' requires"),
        ({"delete": " "}, "the path is empty"),
    ],
)
async def test_invalid_settings_raise_definition_error(project_directory, task, message):
    with pytest.raises(DefinitionError, match=message):
        await project_directory.run_task("file", task)


async def test_make_directory_creates_parents(project_directory):
    await project_directory.run_task("file", {"make_folder": "a/b/c"})
    assert (project_directory / "a/b/c").is_dir()


@pytest.mark.parametrize("operation", ["copy", "move"])
async def test_existing_target_aborts_entire_operation(project_directory, operation):
    for name, text in {"in/a": "new", "in/b": "new", "out/b": "old"}.items():
        project_directory.write(name, text)
    before, task = project_directory.read_tree(), {operation: "in/*", "to": "out"}
    assert "out/b already exists; set overwrite" in await project_directory.expect_task_failure(
        "file", task
    )
    assert project_directory.read_tree() == before
    await project_directory.run_task("file", task | {"overwrite": True})
    assert project_directory.read_tree("out") == {"a": "new", "b": "new"}


async def test_parallel_moves_to_one_name_lose_no_file(project_directory):
    for number in range(12):
        project_directory.write(f"in/{number}", str(number))
    tasks = "".join(f"  t{n}: {{file: {{move: in/{n}, to: out/one}}}}\n" for n in range(12))
    await project_directory.expect_failure(f"max_parallel: 12\ntasks:\n{tasks}")
    assert sorted(map(int, project_directory.read_tree().values())) == list(range(12))


async def test_existing_name_with_wildcard_is_literal(project_directory):
    project_directory.write("in/a?.csv", "odd")
    project_directory.write("in/ab.csv", "plain")
    await project_directory.run_task("file", {"delete": "in/a?.csv"})
    (project_directory / "why?").mkdir()
    await project_directory.run_task("file", {"move": "in/*", "to": "why?/new/deep/"})
    assert project_directory.read_tree() == {"why?/new/deep/ab.csv": "plain"}


async def test_stale_target_is_not_treated_as_completed_move(project_directory):
    project_directory.write("archive/a.csv", "yesterday")
    (project_directory / "in").mkdir()
    assert "does not exist" in await project_directory.expect_task_failure(
        "file", {"move": "in/a.csv", "to": "archive/"}
    )


@pytest.mark.parametrize("operation", ["copy", "move"])
@pytest.mark.parametrize("source", ["in/a.csv", "in/*.csv", "in"])
async def test_retry_of_completed_operation_succeeds(project_directory, operation, source):
    project_directory.write("in/a.csv", "a")
    await project_directory.run_with_retry({"file": {operation: source, "to": "out/"}})
    assert list(project_directory.read_tree("out").values()) == ["a"]


_DIES_AFTER_REMOVING = """
    import os

    def arm(ctx):
        unlink = os.unlink

        def unlink_and_die(path):
            unlink(path)
            if str(path).endswith("in/b.csv"):
                os.kill(os.getpid(), 9)

        os.unlink = unlink_and_die
"""


@pytest.mark.parametrize("source", ["in/*.csv", "in"])
def test_killed_move_is_resumed(project_directory, other_file_system, source):
    files = {"a.csv": "a", "b.csv": "b"}
    for name, text in files.items():
        project_directory.write(f"in/{name}", text)
    project_directory.write("steps.py", _DIES_AFTER_REMOVING)
    project_directory.write(
        "main.yaml",
        f"""
        tasks:
          arm: {{python: "steps:arm"}}
          move: {{after: [arm], file: {{move: "{source}", to: {other_file_system}/out}}}}
    """,
    )
    assert project_directory.run_cli("run", "main.yaml").returncode == -9
    resumed = project_directory.run_cli("resume")
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    assert (
        project_directory.read_tree("in"),
        project_directory.read_tree(other_file_system / "out"),
    ) == (
        {},
        files,
    )


@pytest.mark.parametrize("operation", ["copy", "move"])
async def test_move_works_across_file_systems(project_directory, other_file_system, operation):
    script = project_directory.write("in/sub/run.sh", "x")
    script.chmod(0o750)
    os.utime(script, (1000, 2000))
    (project_directory / "in/link").symlink_to("sub/run.sh")
    await project_directory.run_task("file", {operation: "in", "to": other_file_system / "out"})
    copy = (other_file_system / "out/sub/run.sh").stat()
    assert (copy.st_mode & 0o777, copy.st_mtime) == (0o750, 2000)
    assert (other_file_system / "out/link").readlink() == Path("sub/run.sh")
    assert os.listdir(other_file_system) == ["out"]  # noqa: PTH208
    assert (project_directory / "in").exists() == (operation == "copy")


async def test_failed_move_preserves_source_and_creates_no_target(
    project_directory, other_file_system
):
    project_directory.write("in/a.csv", "a")
    os.mkfifo(project_directory / "in/pipe")
    assert "not a file" in await project_directory.expect_task_failure(
        "file", {"move": "in", "to": f"{other_file_system}/"}
    )
    assert project_directory.read_tree() == {"in/a.csv": "a"}
    assert not list(other_file_system.iterdir())


async def test_move_preserves_source_that_grows_during_copy(project_directory, other_file_system):
    source = project_directory.write("big", bytes(30 << 20))
    is_move = asyncio.ensure_future(
        project_directory.expect_task_failure(
            "file", {"move": "big", "to": f"{other_file_system}/"}
        )
    )
    with source.open("ab", 0) as writer:
        while not is_move.done():
            writer.write(b"x")
            await asyncio.sleep(0)
    assert "changed while it was copied" in is_move.result()
    assert (source.exists(), list(other_file_system.iterdir())) == (True, [])


async def test_cancelled_copy_leaves_no_files(project_directory):
    with project_directory.write("big", "").open("wb") as big:
        big.truncate(20 << 30)
    (out := project_directory / "out").mkdir()
    package = project_directory.build_package("file", {"copy": "big", "to": "out/"})
    await project_directory.cancel(
        package, lambda _: project_directory.wait_until(lambda: any(out.iterdir()))
    )
    assert not list(out.iterdir())


@pytest.mark.parametrize("operation", ["delete", "clear"])
@pytest.mark.parametrize(
    "path", [".", "./", "..", "../..", "in/..", "../project", "~", "~/..", "up/project"]
)
async def test_protected_directory_is_never_removed(project_directory, operation, path):
    project_directory.write("in/a.csv", "a")
    (project_directory / "up").symlink_to("..")
    assert "is protected" in await project_directory.expect_task_failure("file", {operation: path})
    assert project_directory.read("in/a.csv") == "a"


@pytest.mark.parametrize(
    "task",
    [{"delete": "*"}, {"delete": "~/*.*"}, {"delete": "../p*/"}, {"move": ".", "to": "../x"}],
)
async def test_protected_directory_is_never_emptied_or_moved(project_directory, task):
    assert "is protected" in await project_directory.expect_task_failure("file", task)


@pytest.mark.parametrize("operation", ["delete", "clear"])
async def test_empty_path_from_expression_is_rejected(project_directory, operation):
    task = {operation: {"expr": "@where"}}
    assert "the path is empty" in await project_directory.expect_task_failure(
        "file", task, variables={"where": ""}
    )


@pytest.mark.parametrize(
    "task", [{"clear": "in"}, {"delete": "in"}, {"delete": "in/link/"}, {"delete": "in/*/"}]
)
async def test_links_are_removed_and_not_followed(project_directory, task):
    project_directory.write("kept/a.csv", "a")
    (project_directory / "in").mkdir()
    (project_directory / "in/link").symlink_to("../kept")
    assert "it is a link" in await project_directory.expect_task_failure(
        "file", {"clear": "in/link"}
    )
    await project_directory.run_task("file", task)
    assert project_directory.read_tree() == {"kept/a.csv": "a"}
    assert not (project_directory / "in/link").is_symlink()


async def test_link_is_not_moved_over_its_target(project_directory):
    project_directory.write("a.csv", "a")
    (project_directory / "link").symlink_to("a.csv")
    task = {"move": "link", "to": "a.csv", "overwrite": True}
    assert "are the same" in await project_directory.expect_task_failure("file", task)


_TREES = st.dictionaries(st.sampled_from(["a", "b", "d", "d/a", "e/f/a"]), st.sampled_from("xy"))
_TREES = _TREES.filter(lambda tree: not {"d", "d/a"} <= tree.keys())


@settings(max_examples=40)
@given(source_tree=_TREES, target_tree=_TREES)
async def test_directory_merge_is_atomic(project_directory, source_tree, target_tree):
    top = Path(tempfile.mkdtemp(dir=project_directory.path))
    for name, tree in (("in", source_tree), ("out", target_tree)):
        (top / name).mkdir()
        for file, text in tree.items():
            project_directory.write(top / name / file, text)
    result = await project_directory.run(
        project_directory.build_package("file", {"move": top / "in", "to": top / "out"})
    )
    conflicts = (
        source_tree | target_tree != target_tree | source_tree
        or {"d", "d/a"} <= (source_tree | target_tree).keys()
    )
    assert (result.status == "failed") == conflicts
    expected = (source_tree, target_tree) if conflicts else ({}, source_tree | target_tree)
    assert (
        project_directory.read_tree(top / "in"),
        project_directory.read_tree(top / "out"),
    ) == expected
