"""`Runtime`, the public interface for running packages and reading their history."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, Unpack, overload

from packtrain import tracing
from packtrain.concurrency import run_in_thread, wait_shielded
from packtrain.contracts import Gap, Subscriber
from packtrain.errors import DuplicateRequestError, Problem, RefusedError, UnknownRunError
from packtrain.events import Event
from packtrain.model import Package
from packtrain.model.base.field_types import to_seconds
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.request import Request
from packtrain.runtime.result import Result
from packtrain.runtime.runs.live_run import LiveRun, Run
from packtrain.runtime.runs.run_view import RunView
from packtrain.runtime.runs.stored_run import StoredRun
from packtrain.runtime.target_selection import Target, select_run_target
from packtrain.state.journal.queries import RunSummary
from packtrain.state.outbox import Delivery
from packtrain.state.repository import StateRepository
from packtrain.subscribers.function_subscriber import FunctionSubscriber
lazy from packtrain.runtime.project_validator import ProjectValidator
lazy from packtrain.runtime.services.abandonment import abandon_run
lazy from packtrain.runtime.services.notifications import resolve_current_address
lazy from packtrain.state.coordination.waits import PendingWait
lazy from packtrain.state.subscription_store import Cursor, SubscriptionStore
lazy from packtrain.subscribers.subscriptions.event_filter import EventFilter
lazy from packtrain.subscribers.subscriptions.receiver import create_receiver
lazy from packtrain.subscribers.subscriptions.subscription import Subscription

type GapHandler = Callable[[Gap], Awaitable[object]]


class Runtime:
    """Runs packages. Use it with `async with`; exiting stops every run that is still active.

    `state` is the file that stores history; with it, any run that did not succeed can be resumed.
    Tasks receive `resources` as `Context.resources`, and `subscribers` receive every run's events.
    History older than `keep_history` is pruned. With None, another process is responsible for
    pruning and for delivering notifications. `tracer_provider` replaces OpenTelemetry's global one.
    """

    def __init__(
        self,
        *,
        state: str | Path | None = None,
        resources: Mapping[str, Any] | None = None,
        subscribers: Iterable[Subscriber | Callable[[Event], Awaitable[None]]] = (),
        keep_history: str | float | timedelta | None = "90d",
        tracer_provider: Any = None,
    ) -> None:
        self._state_file = None if state is None else Path(state).expanduser().resolve()
        self._retention_seconds = None if keep_history is None else to_seconds(keep_history)
        self._resources = resources or {}
        self._subscribers = [_to_subscriber(subscriber) for subscriber in subscribers]
        self._tracer_provider = tracer_provider
        self._launcher: RunLauncher | None = None

    async def __aenter__(self) -> Self:
        try:
            await wait_shielded(asyncio.create_task(self._open()))
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        launcher = self._launcher
        self._launcher = None
        if launcher:
            await wait_shielded(asyncio.create_task(self._close(launcher)))

    async def _close(self, launcher: RunLauncher) -> None:
        await launcher.close()
        if provider := self._tracer_provider or tracing.find_tracer_provider():
            await run_in_thread(tracing.flush_spans, provider)

    async def _open(self) -> None:
        if os.environ.get(tracing.SETUP_VARIABLE):
            await run_in_thread(tracing.set_up_tracing)
        repository = None
        if self._state_file:
            repository = await StateRepository.open(self._state_file, self._retention_seconds)

        # Not through `self.launcher`, which raises while the last messages are flushed on exit.
        async def resolve_address(delivery: Delivery) -> Mapping[str, Any]:
            return await resolve_current_address(launcher, delivery)

        launcher = RunLauncher(repository, self._resources, self._subscribers, resolve_address)
        launcher.observers.tracer_provider = self._tracer_provider
        self._launcher = launcher

    @property
    def launcher(self) -> RunLauncher:
        """The open runtime's services, for `cli` and `daemon`. Not part of the documented API."""
        if self._launcher is None:
            raise RefusedError("the runtime is not open; use it inside 'async with Runtime()'")
        return self._launcher

    async def run(
        self, target: Target, name: str | None = None, **request: Unpack[Request]
    ) -> Result:
        """Run `target`, or its job or package `name`, and return the result, even of a failure.

        Cancelling the calling task cancels the run, unless `idempotency_key` found an earlier one.
        """
        try:
            run = await self.launch(target, name, request)
        except DuplicateRequestError as error:
            earlier_run = await self.get(error.run_id)
            return await earlier_run.wait()
        return await _wait_or_cancel(run)

    async def start(
        self, target: Target, name: str | None = None, **request: Unpack[Request]
    ) -> Run:
        """Start a run as `run` does, and return its handle without waiting."""
        try:
            run = await self.launch(target, name, request, buffer_events=True)
        except DuplicateRequestError as error:
            return await self.get(error.run_id)
        if request.get("idempotency_key"):
            await run.wait_until_recorded()
        return run

    async def resume(
        self,
        id: str | None = None,
        target: Target | None = None,
        *,
        done: Collection[str] = (),
        redo: Collection[str] = (),
        **request: Unpack[Request],
    ) -> Result:
        """Resume the run `id`, by default the latest that did not succeed, and return the result.

        `target` is needed only for a package built in Python that this runtime has not run.
        The tasks in `done` count as finished, and those in `redo` run again.
        """
        resume = ResumeRequest(id=id or "", done=done, redo=redo)
        return await _wait_or_cancel(await self.launch(target, None, request, resume))

    async def start_resume(
        self,
        id: str | None = None,
        target: Target | None = None,
        *,
        done: Collection[str] = (),
        redo: Collection[str] = (),
        **request: Unpack[Request],
    ) -> Run:
        """Resume a run as `resume` does, and return its handle without waiting."""
        resume = ResumeRequest(id=id or "", done=done, redo=redo)
        return await self.launch(target, None, request, resume, buffer_events=True)

    async def abandon(self, id: str) -> RunSummary:
        """Close the unfinished run `id`, so that nothing resumes it. Its committed writes stay."""
        return await abandon_run(self.launcher, id)

    async def send_signal(
        self, name: str, payload: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> bool:
        """Store the signal `name` for the tasks and triggers that wait for it, now or later.

        Return False if it is ignored, because one with the same `name` and `key` was sent before.
        """
        payload = {} if payload is None else payload
        return await self.launcher.coordinator.send_signal(name, payload, key)

    async def approve(self, id: str, path: str | None = None, *, comment: str = "") -> str:
        """Approve the request of the task `path` in the run `id`, and return the task's full path.

        `path` is needed only if the run has several pending approvals.
        """
        return await self.launcher.coordinator.decide(id, path, is_approved=True, comment=comment)

    async def reject(self, id: str, path: str | None = None, *, comment: str = "") -> str:
        """Reject a request as `approve` accepts one. An `approval` task then fails."""
        return await self.launcher.coordinator.decide(id, path, is_approved=False, comment=comment)

    async def list_waits(self, id: str | None = None) -> list[PendingWait]:
        """Return the tasks of the run `id`, or of all runs, that wait for a signal or approval."""
        return await self.launcher.coordinator.list_waits(id)

    @overload
    def subscribe(
        self,
        handler: Callable[[Event], Awaitable[object]] | Subscriber,
        /,
        *event_classes: type[Event],
        path: str | None = None,
        name: str | None = None,
        after: int | None = None,
        on_gap: GapHandler | None = None,
    ) -> Subscription: ...

    @overload
    def subscribe[A: Event, B: Event, C: Event, D: Event](
        self,
        handler: Callable[[A | B | C | D], Awaitable[object]],
        first_class: type[A],
        second_class: type[B] = ...,  # one variable would make mypy infer Event, not the union
        third_class: type[C] = ...,
        /,
        *other_classes: type[D],
        path: str | None = None,
        name: str | None = None,
        after: int | None = None,
        on_gap: GapHandler | None = None,
    ) -> Subscription: ...

    def subscribe(
        self,
        handler: Callable[[Any], Awaitable[object]] | Subscriber,
        /,
        *event_classes: type[Event],
        path: str | None = None,
        name: str | None = None,
        after: int | None = None,
        on_gap: GapHandler | None = None,
    ) -> Subscription:
        """Return a subscription, which awaits `handler` for each event inside `async with`.

        Only instances of `event_classes` whose path matches the glob `path` are delivered. With a
        state file, those of all processes are, from now on or past the sequence number `after`.
        A `name` stores the position, and makes delivery at least once. `on_gap` reports a loss.
        """
        receiver = create_receiver(handler, EventFilter(event_classes, path), on_gap, name)
        return self.launcher.observers.subscriptions.create_subscription(receiver, name, after)

    async def list_subscriptions(self) -> list[Cursor]:
        """Return the position and the lag of each named subscriber of the state file."""
        return await SubscriptionStore(self.launcher.require_repository()).list_cursors()

    async def remove_subscription(self, name: str) -> None:
        """Delete the cursor `name`, which must not be in use. Retention stops waiting for it."""
        await SubscriptionStore(self.launcher.require_repository()).remove_cursor(name)

    async def get(self, id: str) -> Run:
        """Return the run `id` of this runtime or, with a state file, of any other."""
        if run := self.launcher.find_run(id):
            return run
        repository = self.launcher.repository
        if repository is None:
            raise UnknownRunError(f"there is no run '{id}'")
        summary = await repository.history.find(id)
        return StoredRun(summary.id, repository)

    def cancel_all(self, *, grace: float = 0) -> int:
        """Ask every active run to stop, and return their number.

        With `grace`, running tasks have that many seconds to finish and the runs end `interrupted`.
        """
        runs = self.launcher.active_runs.values()
        for run in runs:
            if grace:
                run.drain(grace)
            else:
                run.cancel()
        return len(runs)

    async def runs(self, limit: int = 20) -> list[RunSummary]:
        """Return the newest `limit` runs in the history, newest first."""
        return await self.launcher.require_repository().history.list_runs(limit)

    async def summary(self, id: str) -> RunSummary:
        """Return the run in the history whose id is, or uniquely starts with, `id`."""
        return await self.launcher.require_repository().history.find(id)

    def history(self, id: str, *, follow: bool = False) -> AsyncIterator[Event]:
        """Yield the stored events of every attempt of run `id`; with `follow`, until it ends."""
        return StoredRun(id, self.launcher.require_repository()).events(follow=follow)

    async def build_view(self, run: RunSummary) -> RunView:
        """Return the status, timing and row counts of each task of `run`."""
        return await StoredRun(run.id, self.launcher.require_repository()).build_view(run.status)

    async def load(self, target: Target, name: str | None = None) -> Package:
        """Return the package that `run` would run for `target` and `name`."""
        with self.launcher.open_loader() as (loader, _):
            run_target = await select_run_target(loader, target, name)
        return run_target.package

    async def validate(
        self,
        target: Target,
        name: str | None = None,
        *,
        offline: bool = False,
        **request: Unpack[Request],
    ) -> list[Problem]:
        """Return the problems of `target`, or of its job or package `name`, without running it.

        With `offline`, no connection is opened.
        """
        with self.launcher.open_loader(request) as (loader, threads):
            validator = ProjectValidator(loader, threads, request, self._resources, offline)
            return await validator.validate(target, name)

    async def launch(
        self,
        target: Target | None,
        name: str | None,
        request: Request,
        resume: ResumeRequest | None = None,
        *,
        buffer_events: bool = False,
    ) -> LiveRun:
        """Start a run, or continue the one in `resume`. Not part of the documented API."""
        if resume:
            return await self.launcher.resume(resume, target, request, buffer_events=buffer_events)
        assert target is not None
        return await self.launcher.start(target, name, request, buffer_events=buffer_events)


def _to_subscriber(subscriber: Subscriber | Callable[[Event], Awaitable[None]]) -> Subscriber:
    if isinstance(subscriber, Subscriber):
        return subscriber
    return FunctionSubscriber(function=subscriber)


async def _wait_or_cancel(run: LiveRun) -> Result:
    """Wait for `run`. If the calling task is cancelled, cancel `run` and wait for its end first."""
    try:
        return await run.wait()
    except asyncio.CancelledError:
        await run.cancel_and_wait()
        raise
