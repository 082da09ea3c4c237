"""Imported only by the daemon's fork server, so that workers inherit modules and built models."""

from importlib import import_module

from packtrain.loading import Plugins
from packtrain.model import Package, Project

_PRELOADED_MODULES = (
    "packtrain.daemon.workers.main",
    "packtrain.expressions.type_checker",
    "packtrain.loading.yaml_reader",
    "packtrain.state.catalog",
    "packtrain.subscribers.notifications.approval_notifier",
    "packtrain.subscribers.notifications.email_channel",
    "packtrain.subscribers.notifications.notifier",
    "cronsim",
    "cryptography.hazmat.primitives.ciphers.aead",
    "tzlocal",
)
_PRELOADED_TASK_TYPES = ("python", "set", "sql")


def _preload() -> None:
    for module_name in _PRELOADED_MODULES:
        import_module(module_name)
    Package.model_rebuild()
    Project.model_rebuild()
    task_types = Plugins().tasks
    for type_name in _PRELOADED_TASK_TYPES:
        task_types[type_name].model_rebuild()


_preload()
