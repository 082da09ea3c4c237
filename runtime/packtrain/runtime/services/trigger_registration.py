"""Storing a project's triggers, so that their occurrences are kept while no scheduler runs."""

from collections.abc import Iterator
from contextlib import suppress

from packtrain.engine.scope.parameters import ParameterSource, get_parameter_source
from packtrain.errors import PacktrainError
from packtrain.model import Parameter, Project, Variable
from packtrain.model.trigger import Trigger
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.request import get_default_env
from packtrain.runtime.target_selection import RunTarget, format_job_identity, select_run_target
from packtrain.state.coordination.payload_rules import PayloadRules
from packtrain.state.coordination.triggers import TriggerSource


async def register_triggers(launcher: RunLauncher, project: Project) -> None:
    """Replace the stored triggers of `project` with those that its jobs have now."""
    sources: list[TriggerSource] = []
    with launcher.open_loader() as (loader, _):
        for job_name, job in project.jobs.items():
            rules = None
            if any(trigger.signal for trigger in job.triggers):
                with suppress(PacktrainError):  # each of its runs reports a broken package
                    rules = _describe_parameters(await select_run_target(loader, project, job_name))
            for trigger in job.triggers:
                sources += _iterate_sources(project, job_name, trigger, rules)
    await launcher.require_repository().triggers.register(project.name, sources)


def _iterate_sources(
    project: Project, job_name: str, trigger: Trigger, rules: PayloadRules | None
) -> Iterator[TriggerSource]:
    identity = format_job_identity(project.name, job_name)
    if trigger.file:
        yield TriggerSource(identity, trigger.key, "", "file")
    if trigger.signal:
        yield TriggerSource(identity, trigger.key, trigger.signal, "signal", rules)
    for upstream_name in trigger.job:
        upstream_identity = format_job_identity(project.name, upstream_name)
        yield TriggerSource(identity, trigger.key, upstream_identity, trigger.status)


def _describe_parameters(run_target: RunTarget) -> PayloadRules:
    project = run_target.project
    package = run_target.package
    assert run_target.job
    environment = project.environments.get(get_default_env(project) or "")
    declarations: dict[str, Parameter | Variable] = {
        name: variable for name, variable in package.variables.items() if not variable.expr
    }
    declarations |= {**project.parameters, **package.parameters}
    job_arguments = {name.rpartition("::")[2] for name in run_target.job.parameters}
    required_names = []
    for name, declaration in declarations.items():
        if not isinstance(declaration, Parameter) or declaration.env:
            continue  # the scheduler's process may have that environment variable
        overrides = environment.parameters if environment and name not in package.parameters else {}
        source = get_parameter_source(name, declaration, job_arguments, overrides)
        if source is ParameterSource.MISSING and declaration.required is True:
            required_names.append(name)
    types = {
        name: str(declaration.data_type) if declaration.data_type else None
        for name, declaration in declarations.items()
    }
    job = f"{project.name}/{run_target.job_name}"
    return PayloadRules(job=job, types=types, required=required_names)
