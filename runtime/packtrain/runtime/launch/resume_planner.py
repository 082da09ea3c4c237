"""Loads the earlier attempts of a run, and restores an execution to where they stopped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from packtrain.engine import Execution, Ledger
from packtrain.engine.resume.preparation import prepare_resume
from packtrain.errors import OverlapError, RefusedError
from packtrain.events import Event, RunStarted, to_json_value
from packtrain.model import Secret
from packtrain.model.values.serialization import UnsavedValue
from packtrain.runtime.launch.run_locks import RunLocks
from packtrain.runtime.launch.run_metadata import RunMetadata, find_first_start, find_last_start
from packtrain.state.journal.queries import History
from packtrain.state.repository import StateRepository


@dataclass(frozen=True, kw_only=True)
class ResumeRequest:
    """A request to resume the run `id` or, if it is empty, the latest that did not succeed.

    The tasks in `done` count as finished, and those in `redo` run again.
    """

    id: str
    done: Collection[str] = ()
    redo: Collection[str] = ()
    is_automatic: bool = False
    """A scheduler asks for it. The run must be open, and a later success does not reject it."""
    expected_status: str | None = None
    """The status in which a scheduler found the run. Any other raises OverlapError."""


async def ensure_resumable(
    history: History, run_id: str, identity: str, resume: ResumeRequest | None, *, force: bool
) -> None:
    """Raise RefusedError unless `resume` can continue `run_id`, a run of `identity`.

    The caller holds the run's lock. `resume` is None if a checkpoint selected the run.
    """
    run = await history.find(run_id)
    status = run.status
    if resume and resume.expected_status not in (None, status):
        raise OverlapError(f"run {run_id} is no longer {resume.expected_status}")
    if run.is_in_progress:
        is_resumable = status == "waiting" or bool(resume and resume.expected_status)
        if not is_resumable or await history.find_live_owner(run_id):
            raise RefusedError(f"run {run_id} is still {status}")
        return
    if status == "abandoned":
        raise RefusedError(f"run {run_id} was abandoned, so it cannot be resumed")
    if status == "succeeded" and not (resume and resume.redo):
        raise RefusedError(f"run {run_id} succeeded, so there is nothing to resume")
    if resume and resume.is_automatic:
        open_runs = await history.list_open_runs(identity)
        if run.job and run not in open_runs:
            raise RefusedError(f"cannot resume {run_id}: a later run has superseded it")
    elif resume and await history.has_unprocessed_input(run_id):
        return  # the later runs had other input
    elif not force:
        later_run = await history.find_later_success(run_id, same_inputs=resume is None)
        if later_run:
            raise RefusedError(
                f"cannot resume {run_id}: the later run {later_run.id} of {later_run.package} "
                "succeeded, and older work could overwrite its results. Use --force to resume "
                "anyway"
            )


class ResumePlanner:
    """Collects the events of the run that `execution`, a run of `identity`, continues.

    `previous_events` stays empty for a new run. `force` permits a resume although a finished task
    has changed or a later run has succeeded.
    """

    def __init__(
        self,
        execution: Execution,
        identity: str,
        repository: StateRepository | None,
        locks: RunLocks,
        *,
        force: bool,
    ) -> None:
        self._execution = execution
        self._identity = identity
        self._repository = repository
        self._locks = locks
        self._force = force
        self.previous_events: list[Event] = []
        self.unstored_events: list[Event] = []
        """The end of `previous_events`, which the journal must store before `run_started`."""

    @property
    def attempt(self) -> int:
        """The number of the attempt that is about to start."""
        if not self.previous_events:
            return 1
        return find_last_start(self.previous_events).attempt + 1

    def get_previous_metadata(self) -> RunMetadata:
        """Return the metadata of the latest attempt in `previous_events`."""
        return RunMetadata.from_event(find_last_start(self.previous_events))

    async def load_from_journal(self, run_id: str, resume: ResumeRequest | None) -> None:
        """Lock `run_id` and load its events, or raise RefusedError if it cannot be resumed.

        `resume` is None if a checkpoint selected the run.
        """
        assert self._repository
        history = self._repository.history
        is_by_scheduler = resume and (resume.is_automatic or resume.expected_status)
        error_class = OverlapError if is_by_scheduler else RefusedError
        lock_file = self._repository.get_run_lock_file(run_id)
        await self._locks.lock_file(lock_file, f"run {run_id} is being resumed", error_class)
        await ensure_resumable(history, run_id, self._identity, resume, force=self._force)
        self._repository.clear_cancel_request(run_id)
        self.previous_events = [
            event async for event in history.read_events(run_id, include_logs=False)
        ]
        self._execution.state.id = run_id
        identity = self.get_previous_metadata().identity
        if identity != self._identity:
            raise RefusedError(f"run {run_id} is a run of {identity}, not of {self._identity}")

    def add_later_attempts(self, events: Sequence[Event]) -> bool:
        """Add the attempts in `events` that follow `previous_events`. Return True if any does."""
        next_attempt = self.attempt

        def is_already_loaded(event: Event) -> bool:
            return not (isinstance(event, RunStarted) and event.attempt >= next_attempt)

        new_events = list(dropwhile(is_already_loaded, events))
        self._add_unstored_events(new_events)
        return bool(new_events)

    async def restore_execution(
        self, resume: ResumeRequest | None, checkpoint_file: Path | None
    ) -> None:
        """Build the ledger from `previous_events`, recover commits in doubt, and apply `resume`.

        `checkpoint_file` is used in error messages only.
        """
        self._ensure_same_parameters(checkpoint_file)
        run_state = self._execution.state
        run_state.ledger = await run_state.threads.run(Ledger, self.previous_events)
        first_attempt = RunMetadata.from_event(find_first_start(self.previous_events))
        run_state.start_time = first_attempt.start_time
        run_state.scheduled_time = first_attempt.scheduled_time
        done_paths: Collection[str] = ()
        redo_paths: Collection[str] = ()
        if resume:
            done_paths = _to_collection(resume.done)
            redo_paths = _to_collection(resume.redo)
        recovery_events = await prepare_resume(run_state, done_paths, redo_paths, force=self._force)
        self._add_unstored_events(recovery_events)

    def _add_unstored_events(self, events: Sequence[Event]) -> None:
        self.previous_events += events
        self.unstored_events += events

    def _ensure_same_parameters(self, checkpoint_file: Path | None) -> None:
        """Raise RefusedError if the environment, or a parameter that is not secret, has changed."""
        previous = self.get_previous_metadata()
        parameters = self._execution.parameters
        differences = []
        for name, old_value in previous.parameters.items():
            if name not in parameters or isinstance(old_value, Secret | UnsavedValue | None):
                continue
            new_value = parameters[name]
            if not isinstance(new_value, Secret) and to_json_value(old_value) != to_json_value(
                new_value
            ):
                differences.append(
                    f"{name} was {to_json_value(old_value)!r} "
                    f"and is now {to_json_value(new_value)!r}"
                )
        env = self._execution.state.options.env
        if previous.env != env:
            differences.append(
                f"the environment was {previous.env or 'none'} and is now {env or 'none'}"
            )
        if differences:
            source = f"the checkpoint file {checkpoint_file}" if checkpoint_file else "it"
            raise RefusedError(
                f"cannot resume {self._execution.state.id}: {source} has other parameters: "
                f"{'; '.join(differences)}. Give the same values, or start a new run with "
                "run --fresh"
            )


def _to_collection(paths: Collection[str]) -> Collection[str]:
    """A single path may be passed as a string."""
    return [paths] if isinstance(paths, str) else paths
