"""The pools that a frame acquires before it starts."""

from packtrain.engine.coordination.pools import get_pool_name, get_pool_sizes
from packtrain.engine.frame import Frame
from packtrain.engine.planning.child_loader import load_child
from packtrain.engine.planning.task_index import iterate_reachable_tasks, walk_tasks
from packtrain.model import Child


async def select_pools(frame: Frame) -> list[str]:
    """Return the pool of `frame`, followed by those of the tasks in a transaction that it owns.

    Those tasks then borrow its slots. If one waited for a slot while the transaction held a lock
    in the database, it could deadlock with a holder of that pool that waits for the lock.
    """
    own_name = get_pool_name(frame)
    names = [own_name] if own_name else []
    if frame.owns_transaction and (sizes := get_pool_sizes(frame)):
        inner_names = await _find_inner_pools(frame)
        names += sorted(name for name in sizes if name in inner_names and name != own_name)
    return names


async def _find_inner_pools(frame: Frame) -> set[str | None]:
    """A child package whose reference is computed is not seen."""
    library = frame.run.library
    names = set()
    for _, task in walk_tasks(frame.path, frame.definition):
        names.add(task.pool)
        if isinstance(task.action, Child):
            loaded = await load_child(library, frame.package.project, task.action)
            if loaded:
                names |= {
                    inner.pool async for _, inner in iterate_reachable_tasks(library, *loaded)
                }
    return names
