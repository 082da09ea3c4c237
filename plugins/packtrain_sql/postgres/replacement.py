"""The check that emptying a table changes no other table."""

from collections.abc import Awaitable, Callable

from packtrain.contracts.database_session import QueryResult
from packtrain_sql.errors import ReferencedTableError
from packtrain_sql.postgres import catalog


async def ensure_isolated_delete(
    run_command: Callable[..., Awaitable[QueryResult]], table: str
) -> None:
    """Raise `ReferencedTableError` if emptying the quoted `table` would change another table."""
    children = await run_command(catalog.INHERITANCE_CHILDREN, table)
    foreign_keys = await run_command(catalog.CASCADING_FOREIGN_KEYS, table)
    if children.values or foreign_keys.values:
        # This permits readers, and blocks the lock that a new referencing row takes on its parent.
        await run_command(f"LOCK TABLE {table} IN EXCLUSIVE MODE")
    for child, parent in children.values:
        if (await run_command(f"SELECT 1 FROM ONLY {child} LIMIT 1")).values:
            raise ReferencedTableError(
                f"cannot replace the rows of {table}: that would delete the rows of {child}, which "
                f"inherits from {parent}; delete the rows in a 'sql' task, and use mode: append"
            )
    for constraint, action, child, query in foreign_keys.values:
        if (await run_command(query)).values:
            raise ReferencedTableError(
                f"cannot replace the rows of {table}: the foreign key {constraint} has ON DELETE "
                f"{action}, which would change the rows of {child}; "
                "use mode: upsert, or empty that table first"
            )
