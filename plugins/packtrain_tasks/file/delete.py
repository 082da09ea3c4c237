"""Planning the deletion of files and directories. A link is deleted itself, and never followed."""

from collections.abc import Sequence
from pathlib import Path

from packtrain import Context
from packtrain.file_changes import Delete
from packtrain_tasks.file.selection import Entry, FileSelector


async def plan_deletes(
    ctx: Context, selector: FileSelector, paths: Sequence[Path], *, is_named: bool
) -> list[Delete]:
    """Return a change for each of `paths` and each entry under them, children first.

    `selector` filters the entries. `is_named` is true if the task named a path without wildcards.
    """
    entries: list[Entry] = []
    while paths:
        level = await selector.select(paths, is_named=is_named)
        entries += level
        paths = await ctx.in_thread(_list_children, level)
        is_named = False
    return [Delete(str(entry.path), entry.version) for entry in reversed(entries)]


def _list_children(entries: list[Entry]) -> list[Path]:
    return [child for entry in entries if entry.is_directory for child in entry.path.iterdir()]
