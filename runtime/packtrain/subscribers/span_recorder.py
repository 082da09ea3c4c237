"""Turns the events of one run into OpenTelemetry spans."""

from opentelemetry import context, trace
from opentelemetry.util.types import AttributeValue

from packtrain import events
from packtrain.engine.ledger.record import get_static_path
from packtrain.tracing import attach_traceparent

_ERROR_STATUSES = ("failed", "interrupted")


class SpanRecorder:
    """Starts a span of `provider` for an attempt of a run, and for each attempt of its tasks.

    The run's span is a child of `traceparent`, or else of the current span. Call `record_event` in
    the asyncio task that publishes the event: a task's span is then current in the task's code.
    Spans get no parameters, variables or log lines, and the engine has masked the errors.
    """

    def __init__(self, provider: trace.TracerProvider, traceparent: str | None) -> None:
        self._tracer = provider.get_tracer("packtrain")
        self._traceparent = traceparent
        self._root_path = ""
        self._spans_by_path: dict[str, trace.Span] = {}

    def record_event(self, event: events.Event) -> None:
        """Start, update or end the span of `event.path`."""
        match event:
            case events.RunStarted():
                self._start_run_span(event)
            case events.TaskStarted():
                self._start_span(event, {"kind": event.kind, "attempt": event.attempt})
            case events.Progress() if span := self._spans_by_path.get(event.path):
                for name, count in event.counts.items():
                    span.set_attribute(f"packtrain.counts.{name}", count)
            case events.TaskRetrying() if event.path != self._root_path:
                self._end_span(event.path, "failed", event.error)
            case events.TaskFinished():
                if event.status == "failed" and event.path not in self._spans_by_path:
                    self._start_span(event, {"kind": event.kind})  # it failed before its start
                self._end_span(event.path, event.status, event.error)
            case events.RunFinished():
                for path in reversed(list(self._spans_by_path)):
                    self._end_span(path, event.status, event.error)

    def _start_run_span(self, event: events.RunStarted) -> None:
        self._root_path = event.path
        if self._traceparent:
            attach_traceparent(self._traceparent)
        attributes: dict[str, AttributeValue] = {"project": event.project, "attempt": event.attempt}
        if event.job:
            attributes["job"] = event.job
        self._start_span(event, attributes)

    def _start_span(self, event: events.Event, attributes: dict[str, AttributeValue]) -> None:
        all_attributes = {"run": event.run, "path": event.path, **attributes}
        span = self._tracer.start_span(
            get_static_path(event.path),
            trace.set_span_in_context(self._find_parent_span(event.path)),
            attributes={f"packtrain.{name}": value for name, value in all_attributes.items()},
        )
        self._spans_by_path[event.path] = span
        context.attach(trace.set_span_in_context(span))

    def _end_span(self, path: str, status: str, error: events.Failure | None) -> None:
        span = self._spans_by_path.pop(path, None)
        if span is None:
            return
        span.set_attribute("packtrain.status", status)
        if error:
            span.set_attribute("error.type", error.type)
        if status in _ERROR_STATUSES:
            span.set_status(trace.StatusCode.ERROR, error.message if error else status)
        span.end()
        if trace.get_current_span() is span:
            context.attach(trace.set_span_in_context(self._find_parent_span(path)))

    def _find_parent_span(self, path: str) -> trace.Span:
        """Return the open span of the nearest ancestor of `path`, or else the current span."""
        while (separator_index := max(path.rfind("/"), path.rfind("["))) > 0:
            path = path[:separator_index]
            if span := self._spans_by_path.get(path):
                return span
        return trace.get_current_span()
