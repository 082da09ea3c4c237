"""Builds the subscribers that a project configures."""

from typing import Any, NamedTuple

from packtrain.contracts import Subscriber
from packtrain.engine import Execution
from packtrain.engine.scope.evaluation import build_settings
from packtrain.loading import FileLoader, Plugins


class LoadedSubscriber(NamedTuple):
    """A `subscriber`, and the evaluated `settings` from which it was built."""

    subscriber: Subscriber
    settings: Any


async def load_subscriber(
    execution: Execution, loader: FileLoader, plugins: Plugins, plugin_name: str, raw_settings: Any
) -> LoadedSubscriber:
    """Build the subscriber `plugin_name`, with `raw_settings` evaluated in `execution`."""
    subscriber_type = await loader.load_plugin(plugins.subscribers, plugin_name)
    settings = await execution.evaluate_settings(raw_settings)
    subscriber = build_settings(subscriber_type, settings)
    return LoadedSubscriber(subscriber.resolve_paths(execution.project.folder), settings)
