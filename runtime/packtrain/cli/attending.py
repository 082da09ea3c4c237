"""Runs packages in the foreground: displays their events, and handles SIGINT and SIGTERM."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from packtrain.cli import options, output, state_paths
from packtrain.cli.masked_streams import mask_standard_streams
from packtrain.cli.rendering.line_renderer import JsonRenderer, LineRenderer
from packtrain.cli.signals import EXIT_CANCELLED, exit_immediately
from packtrain.engine.values.secret_masker import Masker
from packtrain.engine.values.secret_registry import observe_secrets
from packtrain.errors import StateError
from packtrain.runtime import Result, Runtime
lazy from packtrain.cli.rendering.tree_renderer import LiveTreeRenderer

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MAX_UNDELIVERED_WARNINGS = 3


def run_in_foreground(
    generate_results: Callable[..., AsyncIterator[Result]],
    state_file: Path | None,
    *,
    as_json: bool = False,
    keep_history: float | str = "90d",
    renderer: LineRenderer | None = None,
    **request: Any,
) -> None:
    """Display the runs of `generate_results(runtime, **request)` until one does not succeed.

    The command then exits with the code of the last run. By default the renderer is chosen from
    `as_json` and the terminal.
    """
    renderer = renderer or _create_renderer(as_json)
    signal_handler = _StopSignalHandler()
    start_time = datetime.now(UTC)
    masker = Masker()

    @options.run_async
    async def run_all() -> int:
        runtime = Runtime(state=state_file, subscribers=[renderer], keep_history=keep_history)
        async with runtime:
            signal_handler.runtime = runtime
            try:
                results = generate_results(runtime, **request)
                exit_code = await _render_runs(
                    results, renderer, signal_handler, state_file, masker
                )
                signal_handler.exit_code = exit_code
            finally:
                signal_handler.runtime = None
            await _warn_about_undelivered(runtime, start_time)
            return exit_code

    with signal_handler.install(), observe_secrets(masker.add_secrets):
        exit_code = run_all()
    click.get_current_context().exit(exit_code)


async def _render_runs(
    results: AsyncIterator[Result],
    renderer: LineRenderer,
    signal_handler: _StopSignalHandler,
    state_file: Path | None,
    masker: Masker,
) -> int:
    while True:
        # A run can succeed despite a stop request, and the next one must then not start.
        delay = 0 if signal_handler.is_stop_requested else None
        try:
            async with asyncio.timeout(delay) as timeout:
                with renderer.render_run(), mask_standard_streams(masker):
                    result = await anext(results, None)
        except TimeoutError:
            if not timeout.expired():
                raise
            return EXIT_CANCELLED
        if result is None:
            return 0
        resume_command = None
        if state_file:
            resume_command = state_paths.format_resume_command(result.id, state_file)
        renderer.print_result(result, resume_command)
        if result.status == "cancelled":
            return EXIT_CANCELLED
        if result.status != "succeeded":
            return output.EXIT_FAILED
        signal_handler.finished_run_count += 1


async def _warn_about_undelivered(runtime: Runtime, start_time: datetime) -> None:
    """Flush the outbox, and warn about the undelivered messages created since `start_time`."""
    dispatcher = runtime.launcher.outbox_dispatcher
    if not dispatcher or not await dispatcher.flush():
        return
    outbox = runtime.launcher.require_repository().outbox
    with suppress(StateError):  # the run has already reported it
        for delivery in await outbox.list_deliveries(_MAX_UNDELIVERED_WARNINGS, undelivered=True):
            if delivery.created < start_time:
                break
            reason = delivery.error or "it is delayed to be grouped with repeats"
            output.print_error(
                f"warning: the notification '{delivery.notification}' of run {delivery.run} "
                f"is not delivered: {reason}. See: packtrain outbox"
            )


def _create_renderer(as_json: bool) -> LineRenderer:
    if as_json:
        return JsonRenderer()
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        return LiveTreeRenderer()
    return LineRenderer()


class _StopSignalHandler:
    """On SIGINT or SIGTERM, cancels the active run of `runtime`, or exits if there is none."""

    def __init__(self) -> None:
        self.runtime: Runtime | None = None
        self.is_stop_requested = False
        self.finished_run_count = 0
        self.exit_code: int | None = None
        """Set once the last run's result has been printed."""

    @contextmanager
    def install(self) -> Iterator[None]:
        previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in _STOP_SIGNALS
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if self.exit_code is not None:
            exit_immediately(self.exit_code)
        if not self.runtime or self.runtime.launcher.launch_count == self.finished_run_count:
            exit_immediately(EXIT_CANCELLED, "cancelled; no run was under way")
        if self.is_stop_requested and signal_number == signal.SIGINT:
            exit_immediately(EXIT_CANCELLED, "quit without waiting")
        self.is_stop_requested = True
        asyncio.get_running_loop().call_soon_threadsafe(self.runtime.cancel_all)
        with suppress(OSError):
            os.write(2, b"cancelling; press Ctrl-C again to quit without waiting\n")
