"""Finding and reading definitions, plugins and a project's own Python."""

from packtrain.loading.file_loader import FileLoader, PluginCache
from packtrain.loading.plugins import Plugins

__all__ = ["FileLoader", "PluginCache", "Plugins"]
