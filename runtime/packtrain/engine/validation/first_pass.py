"""The first pass: validating a package before any of its tasks runs.

The second pass is the `check` that each task gets just before it runs.
"""

from packtrain import events
from packtrain.engine.failures import ReportedError
from packtrain.engine.frame import Frame
from packtrain.engine.ledger.record import get_static_path
from packtrain.engine.validation.validator import Validator
from packtrain.errors import Problem


async def run_first_pass(frame: Frame) -> None:
    """Validate the package of `frame` and publish its problems. Raise if it must not run."""
    run = frame.run
    is_delayed = frame.package.definition.delay_validation
    is_announced = frame.parent is None and not is_delayed
    if is_announced:
        run.publish(events.ValidationStarted(run=run.id, path=frame.path))
    validator = Validator()
    with frame.interruptible():
        if is_delayed:
            await validator.check_edges(frame)
        else:
            await validator.check_package(frame)
            run.session_pool.unreachable_keys.clear()
    problems = tuple(validator.problems)
    if is_announced or problems:
        run.publish(events.ValidationFinished(run=run.id, path=frame.path, problems=problems))
    fatal_problems = []
    for problem in problems:
        if problem.severity == "warning":
            run.validation_warnings.add((get_static_path(problem.path), problem.message))
        if problem.severity == "error" or run.options.warn_as_error:
            fatal_problems.append(problem)
    if fatal_problems:
        raise _create_validation_error(frame, fatal_problems)


def _create_validation_error(frame: Frame, problems: list[Problem]) -> ReportedError:
    first, *others = problems
    message = f"validation failed: {first.message}"
    if others:
        message += f" (and {len(others)} more)"
    path = first.path or frame.path
    return ReportedError(events.Failure(path=path, type="ValidationError", message=message))
