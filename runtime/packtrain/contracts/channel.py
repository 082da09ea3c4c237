"""The interface of notification channel plugins."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from packtrain.contracts.connection import Connection
from packtrain.errors import TaskError
from packtrain.model import Notification


class DeliveryError(TaskError):
    """A message was not delivered. The outbox stores the error's text, so it must have no secret.

    With `is_transient` the message is retried, and `address_updates` is merged into its address.
    `is_unavailable` means that the server did not reply, which delays its other messages too.
    """

    def __init__(
        self,
        message: str,
        *,
        is_transient: bool = False,
        is_unavailable: bool = False,
        address_updates: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.is_transient = is_transient or is_unavailable
        self.is_unavailable = is_unavailable
        self.address_updates = address_updates or {}


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelMessage:
    """One notification, for any channel."""

    id: str
    """The same in every attempt, so that a recipient can detect a duplicate."""
    subject: str
    text: str
    status: str
    """`Success`, `Fail`, `Late`, `Approval` or `Test`."""
    details: Mapping[str, Any]
    """JSON values: `project`, `job`, `run`, `attempt`, `failures`, and an approval's `path`."""


class ProjectConnection(Protocol):
    """A `connection`, the evaluated `settings` that rebuild it, and the base of its paths."""

    @property
    def connection(self) -> Connection: ...
    @property
    def settings(self) -> dict[str, Any]: ...
    @property
    def directory(self) -> Path: ...


class ChannelContext(Protocol):
    """Evaluates a notification's keys with the parameters and environment of a run."""

    async def evaluate_settings(self, tree: Any) -> Any:
        """Return `tree` with its expressions replaced by their values."""

    async def resolve_connection(self, name: str) -> ProjectConnection:
        """Return the project's connection `name`."""


class Channel(ABC):
    """Delivers notifications. It is created without arguments, and keeps no state."""

    groups_repeats: ClassVar[bool] = False
    """If true, frequent messages about one cause are merged into one with a count."""

    @abstractmethod
    async def resolve_address(
        self, notification: Notification, ctx: ChannelContext
    ) -> dict[str, Any]:
        """Return what `send` needs from `notification`, or raise TaskError. Validation calls it.

        The outbox stores the result encrypted, and another process may send the message.
        """

    @abstractmethod
    async def send(self, message: ChannelMessage, address: Mapping[str, Any]) -> None:
        """Deliver `message` to `address`, or raise DeliveryError."""
