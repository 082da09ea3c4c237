"""The `Run` interface, and its implementation for a run in this process."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from packtrain.concurrency import wait_shielded
from packtrain.engine import Execution
from packtrain.engine.run_state import PriorityClass
from packtrain.errors import RefusedError, StateError
from packtrain.events import Bookkeeping, Event, RunStatusChanged
from packtrain.runtime.result import Result
from packtrain.state.repository import StateRepository


class Run(ABC):
    """A handle on the run `id`. The run continues if a task that waits for it is cancelled."""

    id: str

    @abstractmethod
    def events(self) -> AsyncIterator[Event]:
        """Yield every event from `run_started` to `run_finished`, whenever this is called."""

    @abstractmethod
    def cancel(self) -> None:
        """Ask the run to stop. This is thread-safe; `wait` returns once the run has stopped."""

    @abstractmethod
    async def wait(self) -> Result:
        """Wait for the run to end, and return its result."""


class LiveRun(Run):
    """A run whose `execution` is driven by `task` on this event loop.

    Its events are read from `event_buffer` if there is one, and otherwise from `repository`.
    """

    def __init__(
        self,
        execution: Execution,
        task: asyncio.Task[Result],
        event_buffer: AsyncIterable[Event] | None,
        repository: StateRepository | None,
    ) -> None:
        self.id = execution.state.id
        self._execution: Execution | None = execution
        self._task = task
        self._event_buffer = event_buffer
        self._repository = repository
        self._is_cancelled = False

    def events(self) -> AsyncIterator[Event]:
        if self._event_buffer:
            return aiter(self._event_buffer)
        if self._repository:
            return self._follow_journal(self._repository)
        raise RefusedError(
            f"the events of run {self.id} were not kept; "
            "begin it with start(), or give the runtime a state file"
        )

    def cancel(self) -> None:
        if self._execution and not self._is_cancelled:
            self._is_cancelled = True
            self._task.get_loop().call_soon_threadsafe(self._publish_cancelling)
        if execution := self._execution:
            self._task.get_loop().call_soon_threadsafe(_cancel_execution, execution)

    async def wait(self) -> Result:
        return await asyncio.shield(self._task)

    async def wait_until_recorded(self) -> None:
        """Wait until the run's `run_started` event is in the journal."""
        await asyncio.sleep(0)  # the task publishes it in its first step
        if self._execution:
            with suppress(StateError):  # the run's result reports it
                await self._execution.state.bus.wait_until_stored(1)

    def drain(self, grace: float) -> None:
        """Start no further task, and interrupt those that still run after `grace` seconds."""
        if self._execution and not self._is_cancelled:
            self._execution.drain()
            self._task.get_loop().call_later(grace, self._interrupt)

    async def cancel_and_wait(self) -> None:
        """Cancel the run and wait for its end, even while the calling task is being cancelled."""
        self.cancel()
        await self._wait_until_done()

    async def shut_down(self, *, is_scheduled: bool = False) -> None:
        """Stop the run because its host is stopping, and wait for its end.

        A job's run ends as `interrupted`, so that a scheduler resumes it, as does a run that
        `is_scheduled`. Any other is cancelled. But a run that only waits for signals or approvals
        is suspended, and stays `waiting`.
        """
        execution = self._execution
        if execution and not execution.suspend_if_dormant():
            if is_scheduled or execution.state.options.job:
                self._interrupt()
            else:
                self.cancel()
        await self._wait_until_done()

    def detach_execution(self) -> None:
        """Drop the finished execution, so that a retained handle does not keep it in memory."""
        self._execution = None

    async def _follow_journal(self, repository: StateRepository) -> AsyncIterator[Event]:
        await self.wait_until_recorded()
        async for event in repository.history.read_events(self.id, follow=True):
            if not isinstance(event, Bookkeeping):
                yield event

    def _publish_cancelling(self) -> None:
        if self._execution and self._execution.is_running:
            path = self._execution.package.name
            self._execution.state.publish(
                RunStatusChanged(run=self.id, path=path, status="cancelling")
            )

    def _interrupt(self) -> None:
        """Stop the run now. It ends as `interrupted`, unless `cancel` was called."""
        if self._execution and not self._is_cancelled:
            self._execution.state.min_priority_class = PriorityClass.HANDLER
            self._task.get_loop().call_soon(self._execution.cancel)

    async def _wait_until_done(self) -> None:
        # An error of the task is raised by `wait`. Here it would replace the caller's
        # cancellation, or close the state file while other runs are still stopping.
        with suppress(Exception):
            await wait_shielded(self._task)


def _cancel_execution(execution: Execution) -> None:
    execution.cancel()
    # The engine reports a run at the HANDLER floor as interrupted, but a cancel during the
    # grace period of a shutdown is still a cancel.
    execution.state.min_priority_class = min(
        execution.state.min_priority_class, PriorityClass.RECOVERY
    )
