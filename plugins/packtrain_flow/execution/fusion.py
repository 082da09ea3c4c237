"""Runs adjacent row-wise steps in one call of a thread."""

from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping

from packtrain_flow.data.batch import Batch
from packtrain_flow.execution.flow_resources import FlowResources

# A larger batch gains more from a thread for each step, on its own core, than the switches cost.
_MAX_FUSED_ROWS = 8192

type _Result = Mapping[str, Batch] | Exception
"""The batches by output name, or the error, that a step gives for one input batch."""


class RowwiseRun:
    """Calls `process` in a thread for each of `batches`, and passes the result to `emit`.

    While batches are small, the thread computes the results of `successors` too. Each successor
    still receives the batch, and then emits or raises its result, so only the thread differs.
    """

    def __init__(
        self,
        process: Callable[[Batch], Mapping[str, Batch]],
        batches: AsyncIterable[Batch],
        emit: Callable[[Mapping[str, Batch]], Awaitable[None]],
        resources: FlowResources,
    ) -> None:
        self.successors: dict[str, list[RowwiseRun]] = {}
        """For each output, the row-wise steps whose only input it is."""
        self._process = process
        self._batches = batches
        self._emit = emit
        self._resources = resources
        self._is_fused = True
        self._precomputed: deque[_Result] = deque()

    async def __call__(self) -> None:
        async for batch in self._batches:
            if self._precomputed:
                result = self._precomputed.popleft()
            else:
                result = await self._resources.run_in_thread(self._process_chain, batch)
            if isinstance(result, Exception):
                raise result
            await self._emit(result)

    def _process_chain(self, batch: Batch) -> _Result:
        """Return the result for `batch`, and precompute those of all fused successors."""
        result = self._try_process(batch)
        pending = [(self, result)]
        while pending:
            step, outputs = pending.pop()
            if isinstance(outputs, Exception):
                continue
            for output, output_batch in outputs.items():
                for successor in step.successors.get(output, ()):
                    successor_result = successor.compute_result(output_batch)
                    if successor_result is not None:
                        pending.append((successor, successor_result))
        return result

    def compute_result(self, batch: Batch) -> _Result | None:
        """Store and return the result for `batch`, which is yet to be queued, if still fused."""
        # Fusion never resumes, so that `process` receives the batches in order, and one at a time.
        self._is_fused &= len(batch) <= _MAX_FUSED_ROWS
        if not self._is_fused or not len(batch):  # an empty batch is not queued
            return None
        result = self._try_process(batch)
        self._is_fused = not isinstance(result, Exception)
        self._precomputed.append(result)
        return result

    def _try_process(self, batch: Batch) -> _Result:
        try:
            return self._process(batch)
        except Exception as error:
            return error
