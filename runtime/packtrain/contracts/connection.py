"""The interfaces of connection plugins: any connection, a database, and a database session."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from packtrain.model import Isolation, Settings, Text


class Connection(Settings):
    """A kind of connection, registered under its URL scheme. Its fields are its settings."""

    url: Text = Field(repr=False)
    read_only: bool = False

    async def check(self, folder: Path) -> None:
        """Raise if the endpoint is unreachable. `folder` is the base of relative paths."""


class SessionEffects(NamedTuple):
    """What a session has done since `Session.take_effects` was last called."""

    has_added_rows: bool
    """True if doing the same again could repeat rows."""
    setting_changes: Sequence[Any] = ()
    """JSON-like values from which `Session.restore_settings` brings a new session to this state."""
    loaded_tables: Collection[str] = ()
    """The tables that it wrote rows to, by their normalized names."""
    cleared_tables: Collection[str] = ()
    """The tables that it deleted rows from, or dropped."""


class Session(ABC):
    """One open database connection, which is in autocommit mode outside `begin`.

    A task in another process uses it through a proxy. Every member for tasks must therefore be a
    class attribute, a synchronous method that needs only those, or an `async def` method whose
    arguments and result can be pickled.
    """

    is_reusable: bool = True
    """False once it has settings or temporary tables that the next task must not inherit."""

    is_borrowed: bool = False
    """True if it belongs to a host's pool, so it is closed after each task instead of kept."""

    pause: Callable[[float], Awaitable[None]] = staticmethod(asyncio.sleep)
    """Await this between attempts to get a lock: it releases the task's slot meanwhile."""

    @abstractmethod
    async def begin(self, isolation: Isolation | None) -> None:
        """Start a transaction at the level `isolation`, or at the database's default."""

    @abstractmethod
    async def prepare(self, run: str, commit: str) -> Any:
        """Return the receipt with which `Database.was_committed` can look up this transaction.

        It must be a JSON value, and None if the transaction changed nothing. `commit` is unique.
        `run` starts with the run's id. Of the commits with the same `run` and `writer_lock`, only
        the last one is ever looked up, so one marker for each `run` is enough.
        """

    @abstractmethod
    async def commit(self) -> None:
        """Commit the open transaction."""

    @abstractmethod
    async def close(self) -> None:
        """Close the connection, rolling back any open transaction."""

    def abort(self) -> None:
        """Make a call that waits for the database raise soon. The session is closed afterwards.

        Called when a statement or a commit continues after its task's timeout or cancellation.
        """
        return

    def take_effects(self) -> SessionEffects:
        """Return the effects since the last call, and reset them."""
        return SessionEffects(has_added_rows=True)

    async def restore_settings(self, setting_changes: Sequence[Any]) -> None:
        """Apply the `setting_changes` of the retained session that this new one replaces."""
        return

    async def waits_for(self, other: Session) -> bool:
        """Return True if its running statement is known to wait for a lock that `other` holds."""
        return False


class Database(Connection):
    """A connection that takes part in transactions."""

    is_fully_transactional: ClassVar[bool] = False
    """True if a query has no effect, and a rollback undoes every effect of a transaction.

    A task that `writes_only_through_sessions` may then use a session while its predecessors'
    results are not yet stored, because its own commit stores them first.
    """

    @abstractmethod
    async def open(self, folder: Path) -> Session:
        """Open a new session. `folder` is the base of relative paths."""

    @abstractmethod
    async def was_committed(self, folder: Path, receipt: Any) -> bool | None:
        """Return whether the transaction with `receipt` committed, or None if that is unknown."""

    def writer_lock(self, folder: Path) -> str | None:
        """Return the name of the lock for writers, if the database allows only one at a time."""
        return None

    async def check(self, folder: Path) -> None:
        await (await self.open(folder)).close()
