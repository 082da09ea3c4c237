"""The command `checkpoint`."""

from pathlib import Path

import click

from packtrain.cli import options, output
from packtrain.errors import RefusedError
from packtrain.state.checkpoint_file import read_checkpoint


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.as_json
def checkpoint(file: Path, as_json: bool) -> None:
    """Show what a checkpoint file contains."""
    content = read_checkpoint(file)
    if content is None:
        raise RefusedError(f"{file} does not exist; a run that succeeds removes its checkpoint")
    del content["journal"]
    if as_json:
        output.print_json(content)
        return
    output.print_line(f"Package {content['package']}, run {content['run']}: {content['status']}")
    if content.get("error"):
        output.print_line(f"Cause: {content['error']}")
    for title in ("parameters", "variables"):
        if values := content.get(title):
            output.print_line(f"{title.capitalize()}:")
            for name, value in values.items():
                output.print_line(f"  {name} = {str(value)[:200]}")
    output.print_line(
        "Finished:" if content["finished"] else "Nothing had finished when it was written."
    )
    for path in content["finished"]:
        output.print_line(f"  {path}")
