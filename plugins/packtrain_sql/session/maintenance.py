"""The session methods that the `maintenance` task calls."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from packtrain_sql.errors import DatabaseError
from packtrain_sql.session.interface import SqlSession

READ_ONLY_ACTIONS = ("back_up", "check_integrity")


class MaintainableSession(SqlSession):
    """A session that supports some of the actions of the `maintenance` task."""

    product_name: ClassVar[str]
    """The name of the database product in error messages."""
    maintenance_scripts: ClassVar[Mapping[str, str | None]] = frozendict()
    """The SQL of each supported action, or None if a method implements the action."""

    async def check_maintenance(self, action: str, backup: Path | None) -> None:
        """Raise `TaskError` if `action` cannot run. `backup` is the target file of `back_up`."""
        if action not in self.maintenance_scripts:
            supported = ", ".join(self.maintenance_scripts) or "none of them; use a 'sql' task"
            raise DatabaseError(f"{self.product_name} has no '{action}'; it has {supported}")

    async def run_maintenance(self, action: str) -> None:
        """Run the script of `action`."""
        await self.execute(self.maintenance_scripts[action] or "")

    async def find_corruption(self) -> list[str]:
        """Return a message for each integrity error, or raise `CorruptDatabaseError`."""
        await self.run_maintenance("check_integrity")
        return []

    async def back_up(self, file: Path) -> None:
        """Write a consistent copy of the database to `file`, which exists and is empty."""
        raise DatabaseError(f"{self.product_name} has no 'back_up'")
