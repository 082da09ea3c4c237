"""Finding jobs that would trigger each other without end through the signals that they send."""

from contextlib import suppress

from packtrain.contracts import TaskType
from packtrain.engine.planning.task_index import iterate_reachable_tasks
from packtrain.errors import PacktrainError, Problem
from packtrain.loading import FileLoader
from packtrain.model import Action, Project
from packtrain.model.trigger import find_trigger_cycle
from packtrain.runtime.target_selection import select_run_target


async def find_signal_cycle(loader: FileLoader, project: Project) -> list[Problem]:
    """Return a problem if the triggers of `project` form a cycle. A computed name is not seen."""
    triggered_jobs = {name: job for name, job in project.jobs.items() if job.triggers}
    senders_by_signal: dict[str, list[str]] = {}
    for name in triggered_jobs:
        with suppress(PacktrainError):  # the validation of the job reports it
            for signal_name in await _list_sent_signals(loader, project, name):
                senders_by_signal.setdefault(signal_name, []).append(name)
    causes_by_job = {
        name: [
            cause
            for trigger in job.triggers
            for cause in (*trigger.job, *senders_by_signal.get(trigger.signal or "", ()))
        ]
        for name, job in triggered_jobs.items()
    }
    cycle = find_trigger_cycle(causes_by_job)
    if not cycle:
        return []
    file, line = project.jobs[cycle[0]].place
    message = f"the triggers and signals form a cycle: {' -> '.join(cycle)}"
    return [Problem(message=message, path=f"jobs.{cycle[0]}", file=file, line=line)]


async def _list_sent_signals(loader: FileLoader, project: Project, job_name: str) -> list[str]:
    run_target = await select_run_target(loader, project, job_name)
    signal_names = []
    async for _, task in iterate_reachable_tasks(loader, project, run_target.package):
        action = task.action
        if isinstance(action, Action) and task.disabled is not True:
            task_type = action.task_type or await loader.load_task_type(action.kind)
            if issubclass(task_type, TaskType):
                signal_names += task_type.get_sent_signals(action.settings)
    return signal_names
