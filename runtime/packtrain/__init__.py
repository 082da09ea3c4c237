"""An async, event-driven runtime for SSIS-style packages."""

# Lazy, so that a command imports only the layers that it uses.
lazy from packtrain.contracts import Connection, Context, Gap, Subscriber, TaskType
lazy from packtrain.daemon import Daemon, Scheduler
lazy from packtrain.errors import (
    DefinitionError,
    DuplicateFiringError,
    IdempotencyKeyError,
    NotFoundError,
    OverlapError,
    PacktrainError,
    RefusedError,
    RunFailedError,
    StateError,
    TaskError,
    UnfinishedRunError,
    UnknownRunError,
    UnknownTargetError,
)
lazy from packtrain.expressions import Expr
lazy from packtrain.model import Child, For, Foreach, Package, Project, Sequence, Task
lazy from packtrain.runtime import Result, Run, Runtime
lazy from packtrain.subscribers.subscriptions.subscription import Subscription

__all__ = [
    "Child",
    "Connection",
    "Context",
    "Daemon",
    "DefinitionError",
    "DuplicateFiringError",
    "Expr",
    "For",
    "Foreach",
    "Gap",
    "IdempotencyKeyError",
    "NotFoundError",
    "OverlapError",
    "Package",
    "PacktrainError",
    "Project",
    "RefusedError",
    "Result",
    "Run",
    "RunFailedError",
    "Runtime",
    "Scheduler",
    "Sequence",
    "StateError",
    "Subscriber",
    "Subscription",
    "Task",
    "TaskError",
    "TaskType",
    "UnfinishedRunError",
    "UnknownRunError",
    "UnknownTargetError",
]
