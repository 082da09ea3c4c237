"""The interface through which the engine loads packages, plugins and functions."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from packtrain.contracts.connection import Connection
from packtrain.contracts.executor import Executor
from packtrain.contracts.task import TaskType
from packtrain.model import Package, Project


class DefinitionLoader(Protocol):
    """Loads definitions and plugins by name. An unknown name raises an error that names it."""

    @property
    def loaded_task_types(self) -> Mapping[str, type[TaskType]]:
        """The task types that `load_task_type` has already imported."""

    async def load_package(
        self, project: Project, name: str, password: str | None = None
    ) -> Package:
        """Return the package `name` of `project`, decrypted with `password` if protected."""

    async def load_package_file(
        self, file: Path, password: str | None = None
    ) -> tuple[Project, Package]:
        """Return the project that `file` belongs to, and the package in it."""

    async def load_deployed_project(self, name: str) -> Project:
        """Return the current deployed version of the project `name`."""

    async def load_task_type(self, kind: str) -> type[TaskType]:
        """Return the task type with the key `kind`."""

    async def load_connection_type(self, scheme: str) -> type[Connection]:
        """Return the connection type for the URL `scheme`."""

    async def load_executor_type(self, name: str) -> type[Executor]:
        """Return the executor type `name`."""

    def get_shared_executor(self, executor: Executor) -> Executor:
        """Return the runtime's single instance that equals `executor`. The runtime closes it."""

    async def load_function(self, directory: Path, reference: str) -> Callable[..., Any]:
        """Import `reference`, which is `module:function`, searching `directory` first."""
