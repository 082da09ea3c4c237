"""Binding a task's settings to its plugin type, and calling that type."""

from packtrain.contracts import TaskType
from packtrain.contracts.executor import Phase
from packtrain.engine.context import TaskContext
from packtrain.engine.frame import Frame
from packtrain.errors import TaskError
from packtrain.model import Action, Template
from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.source_location import SourceLocation


def find_loaded_template(frame: Frame, action: Action) -> Template[TaskType] | None:
    """Return the cached result of `load_template` for `action`, or None."""
    task_type = action.task_type or frame.run.library.loaded_task_types.get(action.kind)
    return action.get_cached_template(task_type)


async def load_template(frame: Frame, action: Action) -> Template[TaskType]:
    """Import the task type of `action`, and validate the settings that are constants."""
    task_type = action.task_type or await frame.run.library.load_task_type(action.kind)
    if not issubclass(task_type, TaskType):
        raise TaskError(f"{task_type.__name__} is not a TaskType")
    collector = ErrorCollector()
    with collector.capture():
        return action.get_template(task_type)
    raise TaskError("; ".join(map(str, collector.to_problems(action.settings, SourceLocation()))))


async def run_phase(task: TaskType, phase: Phase, context: TaskContext) -> None:
    """Call the method `phase` of `task`, on the package's worker if it has one."""
    worker = context.frame.package.worker
    if worker:
        await worker.execute_task(task, phase, context)
    else:
        await getattr(task, phase)(context)
