"""The interfaces of executor plugins, which decide where a child package's tasks run."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from packtrain.contracts.context import Context
from packtrain.contracts.task import TaskType
from packtrain.model import Settings

type Phase = Literal["check", "run"]


class Worker(ABC):
    """Executes the tasks of one child package."""

    @abstractmethod
    async def execute_task(self, task: TaskType, phase: Phase, ctx: Context) -> None:
        """Call the method `phase` of `task`. When cancelled, return only once it has stopped."""

    @abstractmethod
    async def close(self) -> None:
        """Release the worker's resources, after the child package has ended."""


class Executor(Settings):
    """A way to run child packages. Its fields are its settings under `executors`.

    Order, variables, transactions and checkpoints stay with the one engine of the run, so they
    behave the same under every executor. Only the tasks' own code moves.
    """

    joins_transactions: ClassVar[bool] = True
    """If false, validation rejects a child that would take part in its caller's transaction."""

    async def check(self, ctx: Context) -> None:
        """Raise if no child could be started. Online validation calls it in its first pass."""

    @abstractmethod
    async def start(self, ctx: Context, execution: object) -> Worker:
        """Return a worker for one child. `ctx` is the calling task's: wait inside `ctx.idle()`.

        `execution` is the same object for all children until the run ends or is resumed, so it can
        be a weak key for state that they share.
        """

    async def close(self) -> None:
        """Release the resources that workers shared. Called when the runtime closes."""
