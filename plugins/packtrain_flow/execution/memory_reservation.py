"""A step's share of the run's memory budget."""

from packtrain_flow.execution.step_context import StepContext


class MemoryReservation:
    """Holds `byte_count` bytes until `close` or the end of the flow. The methods block."""

    def __init__(self, context: StepContext) -> None:
        self.byte_count = 0
        self._task_context = context.task_context
        context.resources.register(self.close)

    def request_bytes(self, requested_bytes: int) -> bool:
        """Request a total of `requested_bytes`, and return whether all were granted."""
        if requested_bytes > self.byte_count:
            self.byte_count += self._task_context.reserve_memory(requested_bytes - self.byte_count)
        return self.byte_count >= requested_bytes

    def close(self) -> None:
        """Return all bytes to the budget."""
        if self.byte_count:
            self._task_context.release_memory(self.byte_count)
            self.byte_count = 0
