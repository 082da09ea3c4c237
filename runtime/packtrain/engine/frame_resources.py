"""The concurrency slots and database sessions that one frame holds."""

from packtrain.engine.cancellation import Cancellation
from packtrain.engine.resources.priority_semaphore import PrioritySemaphore
from packtrain.engine.run_state import RunState
from packtrain.engine.transactions.session_leases import SessionLeases
lazy from packtrain.engine.resources.pool_slot import PoolSlot


class FrameResources:
    """What a frame must release at the end of each attempt."""

    __slots__ = ("leases", "pool_slots", "slots")

    def __init__(self) -> None:
        self.slots: tuple[PrioritySemaphore, ...] = ()
        """The semaphores of which it holds one slot each."""
        self.leases: SessionLeases | None = None
        self.pool_slots: tuple[PoolSlot, ...] = ()

    def add_slot(self, semaphore: PrioritySemaphore) -> None:
        self.slots += (semaphore,)

    def transfer_slots(self, recipient: FrameResources) -> None:
        recipient.slots = self.slots
        self.slots = ()

    def release_slots(self) -> None:
        for semaphore in self.slots:
            semaphore.release()
        self.slots = ()

    def release_pool_slots(self) -> None:
        for slot in self.pool_slots:
            slot.release()
        self.pool_slots = ()

    def get_leases(self, run: RunState, cancellation: Cancellation) -> SessionLeases:
        """Return the leases, created on first use. `cancellation` aborts their sessions."""
        if self.leases is None:
            self.leases = SessionLeases(run, cancellation)
        return self.leases

    async def release_leases(self, *, reusable: bool) -> None:
        """Return the sessions to the pool if they are `reusable`, and otherwise close them."""
        leases = self.leases
        self.leases = None
        if leases:
            await leases.release(reusable=reusable)
