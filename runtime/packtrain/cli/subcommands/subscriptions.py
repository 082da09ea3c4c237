"""The command `subscriptions`."""

from pathlib import Path

import click

from packtrain.cli import options, output, state_paths
from packtrain.runtime import Runtime
from packtrain.state.subscription_store import Cursor

_TITLES = ("NAME", "SEQUENCE", "LAG", "LAG SECONDS", "ACTIVE")


@click.command()
@click.option("--remove", multiple=True, metavar="NAME", help="Delete this subscriber's cursor.")
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(exists=True))
@options.state
@options.as_json
@options.run_async
async def subscriptions(
    directory: str | None, remove: list[str], state: Path | None, as_json: bool
) -> None:
    """List the named subscribers, and their lag."""
    async with Runtime(state=state_paths.find_state_file(directory, state)) as runtime:
        for name in remove:
            await runtime.remove_subscription(name)
        cursors = await runtime.list_subscriptions()
    output.print_records(cursors, as_json, _TITLES, _format_cursor_row)


def _format_cursor_row(cursor: Cursor) -> tuple[object, ...]:
    return (
        cursor.name,
        str(cursor.sequence),
        str(cursor.lag),
        f"{cursor.lag_seconds:.0f}",
        "yes" if cursor.is_active else "no",
    )
