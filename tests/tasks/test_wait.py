import pytest

from packtrain import DefinitionError


async def test_wait_sleeps_for_duration(project_directory):
    assert (await project_directory.run_task("wait", "30ms")).tasks["it"].duration >= 0.029


async def test_wait_for_file_delays_validation_and_releases_slot(project_directory):
    project_directory.write(
        "steps.py", "def deliver(ctx): (ctx.folder / 'a[1].csv').write_text('a')"
    )
    await project_directory.expect_success("""
        max_parallel: 1
        tasks:
          late: {wait: {file: "a[1].*", every: 5ms, stable_for: 0}}
          deliver: {python: "steps:deliver"}
          take: {after: [late], file: {move: "a[1].csv", to: done/}}
          keep: {after: [take], file: {copy: done, to: kept}}
    """)
    assert project_directory.read_tree("kept") == {"a[1].csv": "a"}


async def test_wait_continues_while_file_grows(project_directory):
    project_directory.write("a.csv", "")
    project_directory.write(
        "steps.py",
        """
        import asyncio

        async def grow(ctx):
            for size in range(1, 31):
                (ctx.folder / "a.csv").write_text("x" * size)
                await asyncio.sleep(0.01)
    """,
    )
    await project_directory.expect_success("""
        tasks:
          grow: {python: "steps:grow"}
          settle: {wait: {file: a.csv, every: 5ms, stable_for: 200ms}}
          take: {after: [settle], file: {copy: a.csv, to: b.csv}}
    """)
    assert project_directory.read("b.csv") == "x" * 30


async def test_wait_ignores_hidden_files_and_directories(project_directory):
    project_directory.write("in/.a.csv", "")
    project_directory.write("in/b.csv/c", "")
    assert "timed out" in await project_directory.expect_task_failure(
        "wait", {"file": "in/*.csv"}, timeout=0.1
    )
    assert project_directory.log == [f"waiting for {project_directory / 'in/*.csv'}"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("soon", "not a duration"),
        ({"duration": 1, "file": "a"}, "a duration, or a 'file'"),
        ({"duration": 1, "stable_for": 1}, "require 'file'"),
        ({"file": ""}, "the path is empty"),
        ({"file": "a", "every": 0}, "greater than 0"),
    ],
)
async def test_invalid_settings_raise_definition_error(project_directory, task, message):
    with pytest.raises(DefinitionError, match=message):
        await project_directory.run_task("wait", task)
