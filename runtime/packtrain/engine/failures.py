"""Converting exceptions to `Failure` values, which hold only masked text."""

import signal
import traceback
from asyncio import CancelledError
from dataclasses import replace
from pathlib import Path

from packtrain.concurrency import flatten_exception_group
from packtrain.engine.context import MAX_MESSAGE_LENGTH
from packtrain.engine.frame import Frame
from packtrain.errors import PacktrainError
from packtrain.events import Failure

_INTERNAL_FILE_PREFIXES = (
    str(Path(__file__).parent.parent),
    str(Path(traceback.__file__).with_name("concurrent")),
    "<frozen ",
)


class ReportedError(PacktrainError):
    """Carries a `failure` that is already text, and may have originated at another path."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def must_propagate(error: BaseException) -> bool:
    """Return whether `error` is meant for the host program and must not fail a task.

    If SIGINT has a custom handler, a `KeyboardInterrupt` can only come from the task's own code.
    """
    if isinstance(error, KeyboardInterrupt):
        return signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return isinstance(error, CancelledError | GeneratorExit)


def describe_error(error: BaseException, path: str) -> Failure:
    """Return `error` as an unmasked failure at `path`. A `PacktrainError` gets no traceback."""
    leaves = flatten_exception_group(error)
    first = leaves[0]
    if len(leaves) == 1 and isinstance(first, ReportedError):
        return replace(first.failure, path=first.failure.path or path)
    type_name = type(first).__name__
    if all(isinstance(leaf, PacktrainError) for leaf in leaves):
        return Failure(path=path, type=type_name, message="; ".join(map(str, leaves)))
    report = traceback.TracebackException.from_exception(error)
    while report.stack and report.stack[0].filename.startswith(_INTERNAL_FILE_PREFIXES):
        del report.stack[0]
    message = f"{type_name}: {first}" if str(first) else type_name
    return Failure(path=path, type=type_name, message=message, traceback="".join(report.format()))


def create_failure(frame: Frame, error: BaseException, path: str | None = None) -> Failure:
    """Return `error` as a masked and truncated failure at `path`, by default that of `frame`."""
    failure = describe_error(error, path or frame.path)
    secrets = frame.run.secrets
    return Failure(
        path=failure.path,
        type=failure.type,
        message=secrets.mask(failure.message)[:MAX_MESSAGE_LENGTH],
        traceback=failure.traceback and secrets.mask(failure.traceback)[-MAX_MESSAGE_LENGTH:],
    )
