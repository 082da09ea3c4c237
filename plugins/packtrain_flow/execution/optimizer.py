"""Optimizes a planned flow. No optimization changes its rows, their order or their errors."""

from collections.abc import Mapping

from packtrain_flow.execution.batch_queue import BatchQueue
from packtrain_flow.execution.fusion import RowwiseRun
from packtrain_flow.execution.step_context import StepContext, StepPlan


def optimize_flow(steps: Mapping[StepContext, StepPlan]) -> None:
    """Optimize `steps`, which are in topological order, before they run."""
    for context in steps:
        context.is_optimized = True
    _prune_columns(steps)
    _fuse_rowwise_steps(steps)


def _prune_columns(steps: Mapping[StepContext, StepPlan]) -> None:
    """Set `used_columns` of each step, from the last step to the first."""
    names_by_queue: dict[BatchQueue, set[str]] = {}
    for context, plan in reversed(list(steps.items())):
        used_names: set[str] = set()
        for queues in context.output_queues.values():
            for queue in queues:
                used_names |= names_by_queue[queue]
        context.used_columns = used_names
        for queue in context.inputs:
            names_by_queue[queue] = set(queue.schema.names)
            if plan.required_columns is not None:
                names_by_queue[queue] &= used_names.union(plan.required_columns)


def _fuse_rowwise_steps(steps: Mapping[StepContext, StepPlan]) -> None:
    runs = {
        context: plan.run for context, plan in steps.items() if isinstance(plan.run, RowwiseRun)
    }
    runs_by_input = {context.inputs[0]: run for context, run in runs.items()}
    for context, run in runs.items():
        for output, queues in context.output_queues.items():
            run.successors[output] = [
                runs_by_input[queue] for queue in queues if queue in runs_by_input
            ]
