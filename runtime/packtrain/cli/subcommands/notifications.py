"""The commands `notify`, `outbox` and `mute`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, cast

import click

from packtrain.cli import options, output, project_lookup, state_paths
from packtrain.contracts.channel import DeliveryError
from packtrain.model.base.field_types import to_seconds
from packtrain.runtime import Runtime
from packtrain.runtime.request import Request
from packtrain.runtime.services.notifications import send_test_notification
from packtrain.state.outbox import Delivery

_MAX_MUTE_DURATION = timedelta(days=36_500)
_DELIVERY_TITLES = ("ID", "CREATED", "RUN", "SUBJECT", "NOTIFICATION", "STATUS", "TROUBLE")


@click.command()
@options.target
@options.overrides
@options.state
@options.run_async
async def notify(target: str, name: str | None, state: Path | None, **request: Any) -> None:
    """Send a test of one of a project's notifications."""
    if name is None:
        raise click.UsageError("name a notification")
    async with state_paths.create_loading_runtime(target, state) as runtime:
        try:
            await send_test_notification(runtime.launcher, target, name, cast(Request, request))
        except DeliveryError as error:
            output.print_error(f"error: {error}")
            raise click.exceptions.Exit(output.EXIT_FAILED) from None
    output.print_line(f"Sent a test of {name}")


@click.command()
@click.option("--retry", is_flag=True, help="First retry the undelivered messages.")
@click.option(
    "--discard",
    multiple=True,
    type=click.IntRange(1, 2**62),
    metavar="ID",
    help="Stop delivering this message.",
)
@options.listing
@options.run_async
async def outbox(
    directory: str | None,
    retry: bool,
    discard: list[int],
    limit: int,
    state: Path | None,
    as_json: bool,
) -> None:
    """List notifications, and whether they were delivered."""
    async with Runtime(state=state_paths.find_state_file(directory, state)) as runtime:
        repository = runtime.launcher.require_repository()
        dispatcher = runtime.launcher.outbox_dispatcher
        for message_id in discard:
            await repository.outbox.discard(message_id)
        if retry and dispatcher:
            await repository.outbox.retry_now()
            dispatcher.wake()
            await dispatcher.flush(delivery_timeout=None)
        deliveries = await repository.outbox.list_deliveries(limit)
    output.print_records(deliveries, as_json, _DELIVERY_TITLES, _format_delivery_row)


def _format_delivery_row(delivery: Delivery) -> tuple[object, ...]:
    return (
        delivery.id,
        output.format_time(delivery.created),
        delivery.run,
        delivery.subject,
        f"{delivery.notification} ({delivery.channel})",
        delivery.status,
        delivery.error,
    )


@click.command()
@project_lookup.job_arguments
@click.option(
    "--for", "seconds", type=to_seconds, metavar="DURATION", required=True, help="0 ends it."
)
@options.run_async
async def mute(names: tuple[str, ...], seconds: float, state: Path | None) -> None:
    """Send none of a job's notifications for a while. The outbox still lists them."""
    if seconds > _MAX_MUTE_DURATION.total_seconds():
        raise click.BadParameter(f"at most {_MAX_MUTE_DURATION.days}d", param_hint="--for")
    async with project_lookup.open_job(names, state) as job:
        await job.repository.outbox.mute(job.identity, seconds)
    if seconds:
        end_time = output.format_time(datetime.now(UTC) + timedelta(seconds=seconds))
        output.print_line(f"{job.display_name} is muted until {end_time}")
    else:
        output.print_line(f"{job.display_name} is not muted")
