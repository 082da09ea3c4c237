"""The frozen model that every source format is read into."""

from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.field_types import (
    Computed,
    Duration,
    Formula,
    Function,
    Interval,
    Text,
    Type,
    is_deferred,
    to_text,
)
from packtrain.model.base.settings import Settings
from packtrain.model.base.source_location import LocatedDict, SourceLocation
from packtrain.model.base.template import Action, Template
from packtrain.model.declarations import ConnectionDefinition, Parameter, Variable
from packtrain.model.job import Job, Schedule
from packtrain.model.notification import Notification
from packtrain.model.package import (
    MAX_NESTING,
    Checkpoint,
    Child,
    Constraint,
    Container,
    Executable,
    For,
    Foreach,
    Handler,
    Isolation,
    Package,
    Sequence,
    Task,
)
from packtrain.model.path_mapping import PathResolver
from packtrain.model.project import Environment, Project
from packtrain.model.trigger import Trigger
from packtrain.model.values.secret import Secret

__all__ = [
    "MAX_NESTING",
    "Action",
    "Checkpoint",
    "Child",
    "Computed",
    "ConnectionDefinition",
    "Constraint",
    "Container",
    "Duration",
    "Environment",
    "ErrorCollector",
    "Executable",
    "For",
    "Foreach",
    "Formula",
    "Function",
    "Handler",
    "Interval",
    "Isolation",
    "Job",
    "LocatedDict",
    "Notification",
    "Package",
    "Parameter",
    "PathResolver",
    "Project",
    "Schedule",
    "Secret",
    "Sequence",
    "Settings",
    "SourceLocation",
    "Task",
    "Template",
    "Text",
    "Trigger",
    "Type",
    "Variable",
    "is_deferred",
    "to_text",
]
