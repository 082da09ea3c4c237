"""The commands `signal`, `approve`, `reject` and `waits`."""

import json
from pathlib import Path
from typing import Any

import click

from packtrain.cli import options, output, state_paths
from packtrain.runtime import Runtime
from packtrain.state.coordination.waits import PendingWait

_WAIT_TITLES = ("RUN", "TASK", "WAITS FOR", "SINCE", "DEADLINE")

_decision_arguments = options.combine(
    click.argument("run"),
    click.argument("path", required=False),
    click.option("--comment", default="", help="Recorded with the decision."),
    options.state,
)


def _parse_payload(ctx: click.Context, option: click.Parameter, text: str) -> dict[str, Any]:
    try:
        payload = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(payload, dict):
        raise click.BadParameter("expected a JSON object")
    return payload


@click.command()
@click.argument("name")
@click.option(
    "-p",
    "--parameter",
    "parameters",
    multiple=True,
    callback=options.parse_pairs,
    metavar="KEY=VALUE",
    help="Add text to the payload.",
)
@click.option(
    "--payload", default="{}", callback=_parse_payload, metavar="JSON", help="The payload."
)
@click.option("--key", help="Ignore this signal if one with the same name and key was sent.")
@options.state
@options.run_async
async def signal(
    name: str,
    parameters: dict[str, str],
    payload: dict[str, Any],
    key: str | None,
    state: Path | None,
) -> None:
    """Send a signal, which is stored for the tasks and jobs that wait for it."""
    state_file = state or state_paths.find_or_prepare_state_file()
    location = "" if state_file.exists() else f" in the new state file {state_file}"
    async with Runtime(state=state_file, keep_history=None) as runtime:
        is_new = await runtime.send_signal(name, payload | parameters, key=key)
    if is_new:
        output.print_line(f"Signal {name} stored{location}")
    else:
        output.print_line(f"Signal {name} ignored: one with the key {key} was sent before")


@click.command()
@_decision_arguments
@options.run_async
async def approve(run: str, path: str | None, comment: str, state: Path | None) -> None:
    """Approve the request of the task PATH, so that the run continues."""
    async with _create_runtime(None, state) as runtime:
        full_path = await runtime.approve(run, path, comment=comment)
    output.print_line(f"Approved {full_path}")


@click.command()
@_decision_arguments
@options.run_async
async def reject(run: str, path: str | None, comment: str, state: Path | None) -> None:
    """Reject the request of the task PATH, which then fails."""
    async with _create_runtime(None, state) as runtime:
        full_path = await runtime.reject(run, path, comment=comment)
    output.print_line(f"Rejected {full_path}")


@click.command()
@options.listing
@options.run_async
async def waits(directory: str | None, limit: int, state: Path | None, as_json: bool) -> None:
    """List the tasks that wait for a signal or an approval, oldest first."""
    async with _create_runtime(directory, state) as runtime:
        pending_waits = await runtime.list_waits()
    output.print_records(pending_waits[:limit], as_json, _WAIT_TITLES, _format_wait_row)


def _create_runtime(directory: str | None, state: Path | None) -> Runtime:
    return Runtime(state=state_paths.find_state_file(directory, state), keep_history=None)


def _format_wait_row(wait: PendingWait) -> tuple[object, ...]:
    subject = f"signal {wait.signal}" if wait.signal else f"approval: {wait.message}"
    deadline = output.format_time(wait.deadline) if wait.deadline else None
    return (wait.run, wait.path, subject, output.format_time(wait.started), deadline)
