"""The installed plugins, found by entry point. Each plugin is imported on first use."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
lazy from importlib.metadata import EntryPoint, distributions

from packtrain.contracts import Connection, Executor, Format, Subscriber, TaskType
from packtrain.contracts.channel import Channel
from packtrain.errors import TaskError, format_unknown_name


class PluginError(TaskError, ValueError):
    """A plugin is not installed, or cannot be loaded."""


class PluginGroup[T](Mapping[str, T]):
    """The plugins of the entry-point group `packtrain.<name>`. A lookup imports one, and blocks.

    `noun` names such a plugin in error messages. Each must subclass `base_class`, unless that is
    None.
    """

    def __init__(self, plugins: Plugins, name: str, noun: str, base_class: type | None) -> None:
        self.name = name
        self.noun = noun
        self.loaded: dict[str, T] = {}
        self._plugins = plugins
        self._base_class = base_class

    @cached_property
    def entry_points(self) -> dict[str, EntryPoint]:
        group = f"packtrain.{self.name}"
        return {entry.name: entry for entry in self._plugins.installed if entry.group == group}

    def __getitem__(self, name: str) -> T:
        if name not in self.loaded:
            self.loaded[name] = self._load_plugin(name)
        return self.loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.entry_points

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.entry_points))

    def __len__(self) -> int:
        return len(self.entry_points)

    def _load_plugin(self, name: str) -> Any:
        if name not in self:
            raise PluginError(format_unknown_name(self.noun, name, self))
        entry = self.entry_points[name]
        try:
            plugin = entry.load()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise PluginError(
                f"cannot load the {self.noun} '{name}' ({entry.value}): {reason}"
            ) from None
        if self._base_class and not (
            isinstance(plugin, type) and issubclass(plugin, self._base_class)
        ):
            raise PluginError(f"{entry.value} is not a subclass of {self._base_class.__name__}")
        return plugin


class Plugins:
    """One `PluginGroup` for each extension point."""

    def __init__(self) -> None:
        self.tasks = PluginGroup[type[TaskType]](self, "tasks", "task type", TaskType)
        self.connections = PluginGroup[type[Connection]](
            self, "connections", "URL scheme", Connection
        )
        self.subscribers = PluginGroup[type[Subscriber]](
            self, "subscribers", "subscriber", Subscriber
        )
        self.channels = PluginGroup[type[Channel]](self, "channels", "channel", Channel)
        self.executors = PluginGroup[type[Executor]](self, "executors", "executor", Executor)
        self.formats = PluginGroup[Format](self, "formats", "file type", None)
        self.commands = PluginGroup[Any](self, "commands", "command", None)

    @cached_property
    def installed(self) -> list[EntryPoint]:
        """The entry points of all installed distributions."""
        # Reversed, so that for a duplicate name the first distribution on `sys.path` is used.
        return [
            entry
            for distribution in [*distributions()][::-1]
            for entry in distribution.entry_points
        ]

    @property
    def groups(self) -> list[PluginGroup[Any]]:
        return [value for value in vars(self).values() if isinstance(value, PluginGroup)]
