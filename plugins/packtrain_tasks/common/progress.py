"""Rate-limited progress reports."""

from collections import Counter
from time import monotonic

from packtrain import Context

_REPORT_INTERVAL = 0.5


class ProgressReporter:
    """Accumulates counts, and reports their totals to `ctx` at most every `_REPORT_INTERVAL`."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._totals: Counter[str] = Counter()
        self._next_report_time = monotonic() + _REPORT_INTERVAL

    def add(self, **counts: int) -> None:
        """Add `counts` to the totals of the same names, and report them if the interval is over."""
        self._totals.update(counts)
        if monotonic() > self._next_report_time:
            self.report()

    def report(self) -> None:
        """Report the totals now."""
        self._next_report_time = monotonic() + _REPORT_INTERVAL
        self._ctx.progress(self._totals)
