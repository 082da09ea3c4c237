"""An SSIS project: the packages in a directory or an `.ispac`, and their shared definitions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import yaml

from packtrain.model.base.source_location import SourceLocation
from packtrain.model.path_mapping import PathResolver
from packtrain_ssis.control_flow.configurations import ConfigurationLoader, apply_file
from packtrain_ssis.control_flow.connections import SERVER_KINDS, index_managers, read_manager
from packtrain_ssis.control_flow.declarations import read_project_parameters
from packtrain_ssis.control_flow.package import check_format, count_executables, read_package
from packtrain_ssis.control_flow.property_paths import PropertyResolver
from packtrain_ssis.errors import Blocker, UnsupportedError
from packtrain_ssis.source.project_files import ProjectFiles, read_file
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import REPLACEMENTS_FILE, TranslationContext
from packtrain_ssis.translation.diagnostics import ConnectionManager, Diagnostics
from packtrain_ssis.translation.output_values import RawSettings, get_package_name, omit_defaults

MSDB_CACHE_DIRECTORY = Path(".packtrain", "msdb")


class Override(NamedTuple):
    """A `value` for the property `path`. If `path` is None, `value` is a configuration file."""

    path: str | None
    value: str


@dataclass
class Translation:
    """The result of translating one package. `raw_settings` is None if `file` is unreadable."""

    name: str
    file: str
    raw_settings: RawSettings | None = None
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    executable_count: int = 0
    attributes: Mapping[str, str] = field(default_factory=dict)
    """The attributes of the root element, such as the package's id and version."""


class SsisProject:
    """Translates the packages in the directory or `.ispac` file `path` to raw settings.

    `map_paths` maps Windows path prefixes to local directories. `files` maps each package name to
    its file name. A method that needs an unreadable shared file raises `UnsupportedError`.
    """

    def __init__(self, path: Path, map_paths: Mapping[str, str] | None = None) -> None:
        if path.is_dir():
            self.project_files = ProjectFiles.from_directory(path)
            self.directory = path
        else:
            self.project_files = ProjectFiles.from_archive(path)
            self.directory = path.parent
        if self.directory.parent.parts[-2:] == MSDB_CACHE_DIRECTORY.parts:
            self.directory = self.directory.parents[2]
        self.locator = PathResolver(self.directory, map_paths, windows_paths=True)
        self.files: dict[str, str] = {}
        self._duplicate_files: dict[str, str] = {}
        for file in self.project_files.find_by_suffix(".dtsx"):
            if self.files.setdefault(get_package_name(file), file) != file:
                self._duplicate_files[get_package_name(file)] = file
        self._names_by_casefold = {name.casefold(): name for name in self.files}
        self.extra_replacements: dict[str, str] = {}
        self.can_keep_disabled: Callable[[RawSettings], bool] | None = None
        self.trial_start_time: float | None = None
        self._manager_blockers: list[Blocker] = []

    def find_package(self, name: str) -> str | None:
        """Return the package whose name or file name equals `name`, ignoring case, or None."""
        if name in self.files:
            return name
        return self._names_by_casefold.get(get_package_name(name).casefold())

    def confine_access(self, start_time: float) -> None:
        """Restrict file access to the project and the mapped directories, for a trial run.

        Script replacements that are written at or after `start_time` are ignored.
        """
        map_paths = {str(self.directory): str(self.directory), **(self.locator.map_paths or {})}
        self.locator = PathResolver(self.directory, map_paths, windows_paths=True, is_confined=True)
        self.trial_start_time = start_time

    @cached_property
    def _manifest(self) -> Node | None:
        names = [
            *self.project_files.find_by_suffix("@project.manifest"),
            *self.project_files.find_by_suffix(".dtproj"),
        ]
        for name in names:
            with suppress(UnsupportedError):  # The manifest is optional.
                for node in self.project_files.parse_document(name).walk():
                    if node.tag == "Project" and "ProtectionLevel" in node.attributes:
                        return node
        return None

    @cached_property
    def name(self) -> str:
        """The name in the manifest, or else the name of the directory or archive."""
        properties = self._manifest and self._manifest.find_child("Properties")
        name_node = properties and properties.find_named("Property", "Name")
        return (name_node and name_node.text.strip()) or self.project_files.path.stem or "project"

    @cached_property
    def _parameters(self) -> Node:
        name = self.project_files.find("Project.params")
        return (
            self.project_files.parse_document(name)
            if name
            else Node("Parameters", {}, SourceLocation())
        )

    @cached_property
    def _managers(self) -> list[Node]:
        names = list(self.project_files.find_by_suffix(".conmgr"))
        if self._manifest:
            listed = self._manifest.get_children("ConnectionManagers", "ConnectionManager")
            # Among duplicate names the last wins, so sort the files in the manifest last.
            listed_files = {self.project_files.find(node.get("Name")) for node in listed}
            names.sort(key=lambda name: name in listed_files)
        managers = []
        for name in names:
            try:
                node = self.project_files.parse_document(name)
                node.require("ObjectName")
                managers.append(node)
            except UnsupportedError as error:  # Reported only for packages that lack a manager.
                self._manager_blockers.append(Blocker.from_error(error, "", SourceLocation(name)))
        return managers

    @cached_property
    def replacements(self) -> dict[str, str]:
        """The `module:function` that replaces each script, by path, from `scripts.yaml`."""
        file = self.directory / REPLACEMENTS_FILE
        if not file.exists():
            return {}
        if self.trial_start_time and file.lstat().st_ctime >= self.trial_start_time:
            return {}  # The package on trial could have written the file.
        try:
            content = yaml.load(read_file(file), yaml.BaseLoader) or {}
        except yaml.YAMLError as error:
            content = str(error)
        if not isinstance(content, dict) or not all(
            isinstance(value, str) for value in content.values()
        ):
            hint = "each line must read Package/Task: module:function"
            raise UnsupportedError(f"bad {REPLACEMENTS_FILE}", hint, SourceLocation(str(file)))
        return content

    def _create_context(
        self, path: str, diagnostics: Diagnostics, package_managers: Mapping[str, ConnectionManager]
    ) -> TranslationContext:
        """Return a context with copies of the shared nodes, so reads are tracked per package."""
        shared_managers = index_managers((node.copy() for node in self._managers), is_shared=True)
        replacements = self.extra_replacements | self.replacements
        context = TranslationContext(
            path,
            diagnostics,
            {**shared_managers, **package_managers},
            replacements,
            packages=self._names_by_casefold,
            can_keep_disabled=self.can_keep_disabled,
        )
        parameters = read_project_parameters(self._parameters.copy(), context)
        return context.with_parameters("$Project", parameters)

    @property
    def parameters(self) -> RawSettings:
        """The declarations of the project's parameters, by name."""
        context = TranslationContext(self.name, Diagnostics(), {}, {})
        return {
            name: declaration
            for _, name, declaration in read_project_parameters(self._parameters.copy(), context)
        }

    def get_shared_settings(self) -> RawSettings:
        """Return the raw settings of `project.yaml`.

        A connection manager that reads a package's variables or parameters is omitted. Each package
        that uses it declares it instead.
        """
        diagnostics = Diagnostics()
        context = self._create_context(self.name, diagnostics, {})
        connections = {}
        for manager in dict.fromkeys(context.managers.values()):
            if manager.kind not in SERVER_KINDS:
                continue
            blocker_count = len(diagnostics.blockers)
            connection = None
            with context.collect_blockers(manager.node):
                connection = read_manager(manager, context)
            text = str(connection).replace("@[$Project::", "")
            reads_package_values = "@[" in text or '"@' in text
            if len(diagnostics.blockers) == blocker_count and not reads_package_values:
                connections[manager.name] = connection
        raw_settings = {
            "name": self.name,
            "windows_paths": True,
            "parameters": self.parameters | diagnostics.get_parameters("$Project"),
            "connections": connections,
        }
        return omit_defaults(raw_settings)

    def translate(self, name: str, overrides: Sequence[Override] = ()) -> Translation:
        """Translate the package `name`, and record its errors as blockers in the result.

        Those `overrides` that target shared parameters or managers also affect later translations.
        """
        result = Translation(name, str(self.project_files.path / self.files[name]))
        try:
            if duplicate_file := self._duplicate_files.get(name):
                raise UnsupportedError(
                    "two packages with one name", f"rename it or {duplicate_file}"
                )
            root = self.project_files.parse_document(self.files[name])
            result.attributes = root.attributes
            result.executable_count = count_executables(root)
            check_format(root)
            result.raw_settings = {}
            self._read_package(root, result, overrides)
        except UnsupportedError as error:
            result.diagnostics.blockers.append(
                Blocker.from_error(error, name, SourceLocation(result.file))
            )
        if any(kind == "missing connection manager" for kind, _ in result.diagnostics.blockers):
            result.diagnostics.blockers += self._manager_blockers
        return result

    def translate_with_children(self, name: str) -> list[Translation]:
        """Translate the package `name`, and every package of the project that it may call."""
        translations = {}
        pending = [name]
        while pending:
            name = pending.pop(0)
            if name not in translations:
                translations[name] = self.translate(name)
                pending += sorted(translations[name].diagnostics.children)
        return list(translations.values())

    def _read_package(self, root: Node, result: Translation, overrides: Sequence[Override]) -> None:
        """Translate `root` into `result`, omitting connections that equal the project's."""
        package_managers = index_managers(
            root.get_children("ConnectionManagers", "ConnectionManager"), is_shared=False
        )
        if overrides:
            managers = index_managers(self._managers, is_shared=True) | package_managers
            self._apply_overrides(
                PropertyResolver(root, managers, self._parameters.nodes), overrides, result
            )
        context = self._create_context(result.name, result.diagnostics, package_managers)
        with context.collect_blockers(root):
            properties = PropertyResolver(root, context.managers, ())
            configurations = ConfigurationLoader(properties, context, self.locator)
            configurations.apply()
            first_tasks = dict(_create_configuration_tasks(configurations.tables))
            result.raw_settings = read_package(result.name, root, context, first_tasks)
        assert result.raw_settings is not None
        connections = result.raw_settings.get("connections", {})
        if connections:
            for name, shared_connection in (
                self.get_shared_settings().get("connections", {}).items()
            ):
                if connections.get(name) == shared_connection:
                    del connections[name]
        result.raw_settings = omit_defaults(result.raw_settings)

    def _apply_overrides(
        self, properties: PropertyResolver, overrides: Sequence[Override], result: Translation
    ) -> None:
        for path, value in overrides:
            if path is None:
                apply_file(
                    Path(value),
                    properties,
                    TranslationContext(result.name, result.diagnostics, {}, {}),
                )
            else:
                properties.assign(path, value)


def _create_configuration_tasks(tables: list[RawSettings]) -> Iterator[tuple[str, RawSettings]]:
    """Yield a chain of named `ssis.configure` tasks, one for each of `tables`."""
    for number, settings in enumerate(tables, 1):
        after = {"after": [f"Configuration {number - 1}"]} if number > 1 else {}
        yield f"Configuration {number}", {**after, "ssis.configure": settings}
