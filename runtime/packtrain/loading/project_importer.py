"""Importing a project's own Python without touching `sys.path`.

Its modules live under a private package, so two projects in one process can each have a
`helpers.py`. They get their own `__import__`, so that a plain `import helpers` still works.
Modules are compiled from a snapshot of the sources, so they stay consistent with each other.
"""

import builtins
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from packtrain.errors import NotDefinedError, TaskError, format_unknown_name
from packtrain.loading.python_sources import PythonSources


class _SnapshotLoader(SourceFileLoader):
    """Compiles `content`. Cached bytecode would hide an edit made within the same second."""

    def __init__(self, name: str, file: Path, content: bytes) -> None:
        super().__init__(name, str(file))
        self._content = content

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._content, self.path, "exec", dont_inherit=True)


class ProjectCode:
    """The modules of the project in `directory`, imported from `sources`."""

    def __init__(self, directory: Path, sources: PythonSources) -> None:
        self.sources = sources
        self.functions: dict[str, Callable[..., Any]] = {}
        self._directory = directory
        self._root_package = f"_packtrain_project_{id(self):x}"
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._lock = threading.RLock()
        self._is_local_cache: dict[str, bool] = {}
        root = module_from_spec(ModuleSpec(self._root_package, None))
        sys.modules[self._root_package] = root
        root.__path__ = [str(directory)]

    def load_function(self, reference: str) -> Callable[..., Any]:
        """Import `reference`, which is `module:function`, and cache it in `functions`. Blocks."""
        name, _, attribute = reference.partition(":")
        self._is_local_cache.clear()
        try:
            if self._is_local_module(name):
                module = self._load_module(f"{self._root_package}.{name}")
            else:
                module = import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            valid_names = (file.stem for file in self._directory.glob("*.py"))
            raise NotDefinedError(
                f"in {self._directory}: {format_unknown_name('module', name, valid_names)}"
            ) from None
        try:
            function: Any = reduce(getattr, attribute.split("."), module)
        except AttributeError:
            valid_names = (key for key, value in vars(module).items() if callable(value))
            raise TaskError(
                f"in {name}: {format_unknown_name('function', attribute, valid_names)}"
            ) from None
        if not callable(function):
            raise TaskError(f"{reference} is not a function")
        self.functions[reference] = function
        return self.functions[reference]

    def close(self) -> None:
        """Remove the project's modules from `sys.modules`."""
        for name in [
            name for name in list(sys.modules) if name.partition(".")[0] == self._root_package
        ]:
            del sys.modules[name]

    def _is_local_module(self, name: str) -> bool:
        """Return whether the project defines `name`. A data directory never shadows a library."""
        top_level_name = name.partition(".")[0]
        is_local = self._is_local_cache.get(top_level_name)
        if is_local is None:
            path = self._directory / top_level_name
            files = self.sources.files
            in_snapshot = (
                f"{top_level_name}.py" in files or f"{top_level_name}/__init__.py" in files
            )
            is_local = in_snapshot or path.with_suffix(".py").is_file() or any(path.glob("*.py"))
            self._is_local_cache[top_level_name] = is_local
        return is_local

    def _find_spec(self, name: str, search_paths: list[str]) -> ModuleSpec | None:
        """Find the module `name` in the snapshot, or else in `search_paths` on disk."""
        stem = name.removeprefix(f"{self._root_package}.").replace(".", "/")
        for relative_path in (f"{stem}/__init__.py", f"{stem}.py"):
            if relative_path in self.sources.files:
                return self._create_spec(name, self._directory / relative_path)
        if any(path.startswith(f"{stem}/") for path in list(self.sources.files)):
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(self._directory / stem)]
            return spec
        disk_spec = PathFinder.find_spec(name, search_paths)
        is_source = disk_spec and isinstance(disk_spec.loader, SourceFileLoader)
        if (
            disk_spec
            and disk_spec.origin
            and is_source
            and Path(disk_spec.origin).is_relative_to(self._directory)
        ):
            return self._create_spec(name, Path(disk_spec.origin))
        return disk_spec

    def _create_spec(self, name: str, file: Path) -> ModuleSpec | None:
        loader = _SnapshotLoader(name, file, self.sources.add_file(file))
        # The type stub still requires `load_module`, which Python 3.15 removed.
        return spec_from_file_location(name, file, loader=loader)  # type: ignore[arg-type]

    def _load_module(self, name: str) -> ModuleType:
        with self._lock:
            parent_name, _, child_name = name.rpartition(".")
            parent = self._load_module(parent_name) if parent_name else None
            if name in sys.modules or parent is None:
                return sys.modules[name]
            spec = self._find_spec(name, list(getattr(parent, "__path__", [])))
            if spec is None:
                display_name = name.removeprefix(f"{self._root_package}.")
                raise ModuleNotFoundError(f"No module named '{display_name}'", name=display_name)
            module = module_from_spec(spec)
            sys.modules[name] = module
            vars(module)["__builtins__"] = self._builtins
            try:
                if spec.loader:
                    spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
            setattr(parent, child_name, module)
            return module

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """The `__import__` of the project's modules, which prefers the project's to libraries."""
        if level:
            full_name = resolve_name("." * level + name, (globals or {})["__package__"])
        elif name.partition(".")[0] not in sys.stdlib_module_names and self._is_local_module(name):
            full_name = f"{self._root_package}.{name}"
        else:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = self._load_module(full_name)
        for member in fromlist or ():
            search_paths = list(getattr(module, "__path__", []))
            member_name = f"{full_name}.{member}"
            if (
                search_paths
                and not hasattr(module, member)
                and self._find_spec(member_name, search_paths)
            ):
                self._load_module(member_name)
        if fromlist:
            return module
        return self._load_module(f"{self._root_package}.{name.partition('.')[0]}")
