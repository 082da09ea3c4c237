"""The row counts that a flow reports as its progress."""

import time

from packtrain import Context

_REPORT_INTERVAL = 0.25


class RowCounter:
    """Counts the rows that have left each output, and reports them to `task_context`."""

    def __init__(self, task_context: Context) -> None:
        self._task_context = task_context
        self._row_counts: dict[str, int] = {}
        self._report_time = time.monotonic()

    def add(self, output_name: str, row_count: int) -> None:
        """Add `row_count` to `output_name`, and report if `_REPORT_INTERVAL` has elapsed."""
        self._row_counts[output_name] = self._row_counts.get(output_name, 0) + row_count
        if time.monotonic() - self._report_time > _REPORT_INTERVAL:
            self.report()

    def report(self) -> None:
        """Report all counts now."""
        self._report_time = time.monotonic()
        self._task_context.progress(self._row_counts)
