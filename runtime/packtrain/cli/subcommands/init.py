"""The command `init`."""

import shlex
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

import click

from packtrain.cli import output
from packtrain.errors import RefusedError


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(directory: Path) -> None:
    """Write a small working project."""
    contents_by_path = _read_tree(files("packtrain.cli") / "starter", directory)
    contents_by_path[directory / ".gitignore"] = b".packtrain/\n*.db\nout/\n__pycache__/\n"
    conflicts = [path for path in contents_by_path if path.exists() and path.name != ".gitignore"]
    if conflicts:
        raise RefusedError(f"{conflicts[0]} exists already; nothing was written")
    try:
        for path, content in contents_by_path.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                output.print_line(f"wrote {path}")
    except OSError as error:
        raise RefusedError(f"cannot write {error.filename}: {error.strerror}") from None
    output.print_line(f"\nRun it with: packtrain run {shlex.quote(str(directory))}")


def _read_tree(source: Traversable, target: Path) -> dict[Path, bytes]:
    """Return the content of each file in `source`, by its destination path under `target`."""
    if source.is_file():
        return {target: source.read_bytes()}
    entries = sorted(source.iterdir(), key=lambda entry: entry.name)
    return {
        path: content
        for entry in entries
        for path, content in _read_tree(entry, target / entry.name).items()
    }
