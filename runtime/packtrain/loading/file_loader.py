"""The implementation of `DefinitionLoader` for files, and the cache that its instances share."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from packtrain.contracts import Connection, Executor, Reading, TaskType
from packtrain.errors import NotDefinedError, RefusedError, format_unknown_name
from packtrain.loading import encryption, project_files
from packtrain.loading.code_cache import CodeCache
from packtrain.loading.plugins import PluginGroup, Plugins
from packtrain.loading.project_importer import ProjectCode
from packtrain.loading.python_sources import PythonSources
from packtrain.model import Package, Project
from packtrain.model.project import Deployment


class PluginCache:
    """The plugins, project modules and executors that the runs of one runtime share."""

    def __init__(self) -> None:
        self.plugins = Plugins()
        self.code = CodeCache()
        self.executors: dict[str, Executor] = {}
        self.get_implicit_project = lru_cache(
            lambda name, directory: Project.create_implicit(name, Path(directory))
        )

    def get_project_code(self, directory: Path) -> ProjectCode:
        """Return the modules in `directory` for a child process, which serves only one run."""
        return self.code.get_latest(directory) or self.code.acquire(directory, self)

    async def close(self) -> None:
        """Close the executors and unload the project modules."""
        while self.executors:
            await self.executors.popitem()[1].close()
        self.code.close()


class FileLoader:
    """The `DefinitionLoader` of one run. It reads each file once, so edits cannot affect the run.

    `in_thread` runs blocking calls, `password` is the default for protected packages,
    `open_deployment` returns a deployed project's current version, and `reading` is passed to
    formats.
    """

    def __init__(
        self,
        plugin_cache: PluginCache,
        in_thread: Callable[..., Awaitable[Any]],
        password: str | None,
        open_deployment: Callable[[str], Awaitable[Deployment]],
        reading: Reading | None = None,
    ) -> None:
        self._plugin_cache = plugin_cache
        self._in_thread = in_thread
        self._password = password
        self._open_deployment = open_deployment
        self._reading = reading or Reading({}, {}, is_target=True)
        self._pinned_code: dict[Path, ProjectCode] = {}
        self._deployed_projects: dict[str, Project] = {}
        self._projects: dict[Path, Project] = {}
        self._packages: dict[tuple[Path, str | None], Package] = {}
        self._package_files: dict[tuple[Path | None, str], Path] = {}
        self._opened_files: dict[tuple[Path, str | None], tuple[Project, Package]] = {}

    async def open(self, target: Package | Project | str | Path) -> tuple[Project, Package | None]:
        """Return the project of `target`, and its package if `target` is a package."""
        if isinstance(target, Package):
            return self._plugin_cache.get_implicit_project(target.name, os.getcwd()), target  # noqa: PTH109
        if isinstance(target, Project):
            return target, None
        opened: tuple[Project, Package | None] = await self._in_thread(
            self._open_path, Path(target)
        )
        return opened

    async def load_deployed_project(self, name: str) -> Project:
        if name not in self._deployed_projects:
            deployment = await self._open_deployment(name)
            project: Project = await self._in_thread(
                self._read_project, deployment.frozen_directory
            )
            project = project.copy_with(
                name=name, folder=deployment.project_directory, deployment=deployment
            )
            self._deployed_projects.setdefault(name, project)
        return self._deployed_projects[name]

    async def list_package_names(self, project: Project) -> list[str]:
        """Return the names of the packages of `project`."""
        if project.source is not None:
            return list(project.source)
        files_by_name = await self._in_thread(
            project_files.find_package_files, project.package_folder
        )
        return [*(package.name for package in project.packages), *files_by_name]

    async def load_package(
        self, project: Project, name: str, password: str | None = None
    ) -> Package:
        for python_package in project.packages:
            if python_package.name == name:
                return python_package
        if project.source is not None:
            if name not in project.source:
                raise NotDefinedError(format_unknown_name("package", name, project.source))
            package: Package = await self._in_thread(project.source.__getitem__, name)
            return package
        key = (project.package_folder, name)
        if key not in self._package_files:
            files_by_name = await self._in_thread(
                project_files.find_package_files, project.package_folder
            )
            if name not in files_by_name:
                raise NotDefinedError(
                    format_unknown_name("package", name, await self.list_package_names(project))
                )
            self._package_files[key] = files_by_name[name]
        file = self._package_files[key]
        return self._packages.get((file, password)) or await self._in_thread(
            self._read_package, file, password
        )

    async def load_package_file(
        self, file: Path, password: str | None = None
    ) -> tuple[Project, Package]:
        if (file, password) not in self._opened_files:
            self._opened_files[file, password] = await self._in_thread(
                self._read_file, file, password
            )
        return self._opened_files[file, password]

    @property
    def loaded_task_types(self) -> Mapping[str, type[TaskType]]:
        return self._plugin_cache.plugins.tasks.loaded

    async def load_task_type(self, kind: str) -> type[TaskType]:
        return await self.load_plugin(self._plugin_cache.plugins.tasks, kind)

    async def load_connection_type(self, scheme: str) -> type[Connection]:
        return await self.load_plugin(self._plugin_cache.plugins.connections, scheme)

    async def load_executor_type(self, name: str) -> type[Executor]:
        return await self.load_plugin(self._plugin_cache.plugins.executors, name)

    def get_shared_executor(self, executor: Executor) -> Executor:
        return self._plugin_cache.executors.setdefault(repr(executor), executor)

    async def load_function(self, directory: Path, reference: str) -> Callable[..., Any]:
        code = self._pinned_code.get(directory) or await self._in_thread(self._pin_code, directory)
        return code.functions.get(reference) or await self._in_thread(code.load_function, reference)

    async def get_python_sources(self, directory: Path) -> PythonSources:
        """Return the snapshot from which this run imports the Python in `directory`."""
        code = self._pinned_code.get(directory) or await self._in_thread(self._pin_code, directory)
        return code.sources

    def _pin_code(self, directory: Path) -> ProjectCode:
        """Return this run's modules in `directory`. The first call takes their snapshot."""
        if directory not in self._pinned_code:
            self._pinned_code.setdefault(
                directory, self._plugin_cache.code.acquire(directory, self)
            )
        return self._pinned_code[directory]

    async def load_plugin[T](self, group: PluginGroup[T], name: str) -> T:
        """Return the plugin `name` of `group`, importing it in a thread if necessary."""
        return group.loaded.get(name) or await self._in_thread(group.__getitem__, name)

    def _open_path(self, target: Path) -> tuple[Project, Package | None]:
        target = project_files.resolve_target(target)
        if target == project_files.find_project_file(target.parent):
            target = target.parent
        if target.is_dir() and (project := self._read_project(target)):
            return project, None
        if target.suffix.lower() not in project_files.YAML_SUFFIXES:
            return self._read_format(target, self._reading)
        return self._read_file(target, None)

    def _read_format(self, file: Path, reading: Reading) -> tuple[Project, Package | None]:
        formats = self._plugin_cache.plugins.formats
        extension = file.suffix.lower().lstrip(".")
        if extension not in formats:
            raise RefusedError(
                f"{file}: {format_unknown_name('file type', extension, ['yaml', *formats])}"
            )
        return formats[extension](file, reading)

    def _read_file(self, file: Path, password: str | None) -> tuple[Project, Package]:
        file = file.resolve()
        if file.suffix.lower() not in project_files.YAML_SUFFIXES:
            reading = self._reading._replace(is_target=False)
            format_project, package = self._read_format(file, reading)
            if package is None:
                raise RefusedError(f"{file} is a whole project, not a package")
            return format_project, package
        package = self._read_package(file, password)
        project = self._read_project(project_files.get_project_directory(file))
        return project or Project.create_implicit(file.stem, file.parent, file.parent), package

    def _read_project(self, directory: Path) -> Project | None:
        if directory not in self._projects and (file := project_files.find_project_file(directory)):
            self._projects.setdefault(directory, project_files.read_project(file))
        return self._projects.get(directory)

    def _read_package(self, file: Path, password: str | None) -> Package:
        if (file, password) not in self._packages:
            content = project_files.read_content(file)
            if encryption.is_protected(content):
                content = encryption.unprotect(content, password or self._password, file)
            package = project_files.read_package(file, content, self._plugin_cache.plugins.tasks)
            # Pinned with the YAML, since a task may first import its module hours later.
            if b"python" in content or b"function" in content:
                self._pin_code(project_files.get_project_directory(file))
            self._packages.setdefault((file, password), package)
        return self._packages[file, password]
