"""Publishing the start and the end of a frame. The top package has the run's events instead."""

from packtrain.engine.frame import Frame
from packtrain.events import NO_COUNTS, TaskFinished, TaskStarted, TaskStatus, Write
from packtrain.model import Task


def start_work(frame: Frame) -> None:
    """Mark `frame` as running, and publish `TaskStarted`."""
    frame.mark_running()
    if frame.parent is None:
        return
    fingerprint = None
    on_resume = None
    if isinstance(frame.definition, Task):
        fingerprint = frame.definition.fingerprint
        on_resume = frame.definition.on_resume
        if on_resume is None and frame.follows_failure:
            on_resume = "rerun"  # it reports a failure, so each failed attempt needs its own run
    started = TaskStarted(
        run=frame.run.id,
        path=frame.path,
        kind=frame.kind,
        attempt=frame.attempt.number,
        after=frame.predecessors,
        transaction=frame.transaction.path if frame.transaction else None,
        fingerprint=fingerprint,
        on_resume=on_resume,
    )
    frame.run.publish(started)


def publish_finished(frame: Frame, status: TaskStatus, writes: tuple[Write, ...] = ()) -> None:
    """Publish `TaskFinished` with `status` and the committed variable `writes`."""
    run = frame.run
    if frame.parent is None or run.is_suspended:  # a suspended task continues in the next attempt
        return
    cause = None
    is_absorbed = False
    counted_up_to = None
    if status == "failed":
        errors = frame.attempt.errors
        cause = frame.attempt.cause
        is_absorbed = frame.may_be_absorbed and all(error.absorbed for error in errors)
        own_errors = [error for error in errors if error.source is frame]
        if own_errors:
            counted_up_to = own_errors[-1].counted_up_to
    transaction_path = None
    if frame.transaction and status == "disabled":  # no `TaskStarted` has named it
        transaction_path = frame.transaction.path
    finished = TaskFinished(
        run=run.id,
        path=frame.path,
        kind=frame.kind,
        status=status,
        duration=run.loop.time() - frame.started_at if frame.started_at else 0.0,
        error=cause,
        absorbed=is_absorbed,
        counts=frame.attempt.counts if status == "succeeded" else NO_COUNTS,
        counted_up_to=counted_up_to,
        transaction=transaction_path,
        after=frame.predecessors,
        writes=writes,
    )
    run.publish(finished)
