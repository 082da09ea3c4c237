import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from packtrain.temporary import TemporaryDirectory, remove_orphaned_directories

ORPHAN_NAME = f"packtrain-{'0' * 32}"


def test_spill_directory_of_killed_run_is_removed_by_next_run(project_directory):
    project_directory.write("in.csv", "id\n" + "".join(f"{index}\n" for index in range(10)))
    project_directory.write(
        "steps.py",
        """
        import os

        def kill_once(batch, ctx):
            if not (ctx.folder / "killed").exists():
                (ctx.folder / "killed").touch()
                os.kill(os.getpid(), 9)
            return batch
        """,
    )
    project_directory.write(
        "main.yaml",
        """
        tasks:
          load:
            flow:
              source: {read: in.csv}
              total: {aggregate: {by: id, ignore_case: true}}  # this needs DuckDB, and its directory
              derived: {derive: {label: 'REVERSE(id) + "x"'}}
              kill: {python: "steps:kill_once"}
              target: {write: out.csv}
        """,
    )
    (temporary_root := project_directory / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary_root)}
    killed = project_directory.run_cli("run", "main.yaml", env=environment)
    assert killed.returncode == -signal.SIGKILL, killed.stdout + killed.stderr
    assert list(temporary_root.iterdir())
    assert project_directory.run_cli("run", "main.yaml", env=environment).returncode == 0
    assert list(temporary_root.iterdir()) == []


def test_directories_in_use_survive_concurrent_sweeps(tmp_path):
    def write_and_read(index):
        with TemporaryDirectory(tmp_path) as directory:
            (directory / "spill").write_text(str(index))
            remove_orphaned_directories(tmp_path)
            return int((directory / "spill").read_text())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, range(200))) == list(range(200))
    remove_orphaned_directories(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_sweep_keeps_other_names_and_symbolic_links(project_directory):
    file = project_directory.write("packtrain-backup/content/data", "rows")
    (project_directory / ORPHAN_NAME).symlink_to(project_directory / "packtrain-backup")
    remove_orphaned_directories(project_directory.path)
    assert file.read_text() == "rows"


@pytest.mark.parametrize("is_owner", [True, False])
def test_sweep_removes_only_directories_of_current_user(project_directory, monkeypatch, is_owner):
    file = project_directory.write(f"{ORPHAN_NAME}/content/data", "rows")
    if not is_owner:
        monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    remove_orphaned_directories(project_directory.path)
    assert (project_directory / ORPHAN_NAME).exists() != is_owner
