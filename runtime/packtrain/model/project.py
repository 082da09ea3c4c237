"""Projects, their environments and their deployed versions."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self, Unpack

from pydantic import Field, SkipValidation, model_validator

from packtrain.errors import format_unknown_name
from packtrain.model.base.definition import Definition
from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.field_types import Frozen
from packtrain.model.declarations import ConnectionDefinition, Parameter
from packtrain.model.job import Job
from packtrain.model.key_types import Name, Tree, create_mapping_field
from packtrain.model.notification import Notification
from packtrain.model.package import Package
from packtrain.model.subscription import SubscriptionDefinition
from packtrain.model.trigger import find_trigger_cycle

if TYPE_CHECKING:
    from packtrain.model import keywords

type PoolSize = Annotated[int, Field(ge=1, strict=True)]


class Environment(Definition):
    """Overrides for one deployment target, such as production."""

    map_paths: Annotated[Mapping[str, str], Frozen] = create_mapping_field()
    parameters: Annotated[Mapping[str, Any], Frozen] = create_mapping_field()
    connections: Annotated[Mapping[str, ConnectionDefinition], Frozen] = create_mapping_field()

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[keywords.EnvironmentKeys]) -> None: ...


class Deployment(NamedTuple):
    """One deployed version. Its code is in `frozen_directory`, its data in the project's."""

    project: str
    version: int
    project_directory: Path
    frozen_directory: Path
    env: str | None


class Project(Definition):
    """The parameters, connections, jobs and plugin settings that a set of packages shares."""

    name: str
    main: str | None = None
    parameters: Annotated[Mapping[str, Parameter], Frozen] = create_mapping_field()
    connections: Annotated[Mapping[str, ConnectionDefinition], Frozen] = create_mapping_field()
    notifications: Annotated[Mapping[str, Notification], Frozen] = create_mapping_field()
    pools: Annotated[Mapping[Name, PoolSize], Frozen] = create_mapping_field()
    """The number of slots of each pool."""
    jobs: Annotated[Mapping[Name, Job], Frozen] = create_mapping_field()
    subscribers: Annotated[Mapping[str, Tree], Frozen] = create_mapping_field()
    subscriptions: Annotated[Mapping[Name, SubscriptionDefinition], Frozen] = create_mapping_field()
    executors: Annotated[Mapping[str, Tree], Frozen] = create_mapping_field()
    environments: Annotated[Mapping[str, Environment], Frozen] = create_mapping_field()
    map_paths: Annotated[Mapping[str, str], Frozen] = create_mapping_field()
    windows_paths: bool = False

    folder: Path = Field(default_factory=Path.cwd, repr=False)
    """The base directory of relative paths and `module:function` references."""
    packages: tuple[Package, ...] = Field((), repr=False)
    """Packages built in Python."""
    package_folder: Path | None = Field(None, repr=False)
    """The directory of its package files."""
    source: SkipValidation[Mapping[str, Package] | None] = Field(None, repr=False)
    """Packages in another format, each read when it is first looked up."""
    is_confined: bool = Field(False, repr=False)
    """If true, paths outside the mapped directories are rejected."""
    deployment: Deployment | None = Field(None, repr=False)

    if TYPE_CHECKING:

        def __init__(self, first: str = ..., /, **keys: Unpack[keywords.ProjectKeys]) -> None: ...

    @property
    def code_directory(self) -> Path:
        """The directory of its definitions and Python: a deployed version's copy, or `folder`."""
        return self.deployment.frozen_directory if self.deployment else self.folder

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        errors = ErrorCollector()
        for name, job in self.jobs.items():
            if job.pool is not None and job.pool not in self.pools:
                errors.add(format_unknown_name("pool", job.pool, self.pools), "jobs", name, "pool")
            if job.notify is None:
                continue
            for key in (*job.notify.success, *job.notify.failure):
                if key not in self.notifications:
                    message = format_unknown_name("notification", key, self.notifications)
                    errors.add(message, "jobs", name, "notify")
        self._validate_triggers(errors)
        for name, environment in self.environments.items():
            for key in environment.parameters.keys() - self.parameters.keys():
                message = format_unknown_name("project parameter", key, self.parameters)
                errors.add(message, "environments", name, "parameters", key)
        errors.raise_if_any()
        return self

    def _validate_triggers(self, errors: ErrorCollector) -> None:
        causes_by_job = {
            name: [cause for trigger in job.triggers for cause in trigger.job]
            for name, job in self.jobs.items()
        }
        for name, causes in causes_by_job.items():
            for cause in causes:
                if cause not in self.jobs:
                    message = format_unknown_name("job", cause, self.jobs)
                    errors.add(message, "jobs", name, "triggers")
        cycle = find_trigger_cycle(causes_by_job)
        if cycle:
            message = f"the triggers form a cycle: {' -> '.join(cycle)}"
            errors.add(message, "jobs", cycle[0], "triggers")

    @classmethod
    def create_implicit(
        cls, name: str, directory: Path, package_directory: Path | None = None
    ) -> Project:
        """Return an empty project in `directory`, for a package that belongs to none."""
        fields = {"name": name, "folder": directory, "package_folder": package_directory}
        return _EMPTY_PROJECT.model_copy(update=fields)


_EMPTY_PROJECT = Project.model_construct(name="", folder=Path())
