"""Finds the process's OpenTelemetry provider, and carries trace context between processes.

OpenTelemetry is imported only if the host has imported it, or tracing was requested.
"""

import os
import sys
lazy from importlib.util import find_spec
lazy from pkgutil import resolve_name

lazy from opentelemetry import context, trace
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from packtrain.errors import RefusedError

SETUP_VARIABLE = "PACKTRAIN_OTEL_SETUP"
"""The environment variable with the `module:function` that sets the global tracer provider."""


def find_tracer_provider() -> trace.TracerProvider | None:
    """Return the global tracer provider, or None if none has been set."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return provider


def set_up_tracing() -> None:
    """Call the function in `SETUP_VARIABLE`, if any, unless there is a provider. Blocks."""
    reference = os.environ.get(SETUP_VARIABLE)
    if not reference or find_tracer_provider():
        return
    if not is_opentelemetry_installed():
        raise RefusedError(f"{SETUP_VARIABLE} needs the extra 'otel': install packtrain[otel]")
    try:
        resolve_name(reference)()
    except Exception as error:
        raise RefusedError(
            f"{SETUP_VARIABLE}={reference} failed: {type(error).__name__}: {error}"
        ) from None
    if not find_tracer_provider():
        raise RefusedError(f"{SETUP_VARIABLE}={reference} did not call set_tracer_provider")


def is_opentelemetry_installed() -> bool:
    """Return True if the extra `otel` is installed."""
    return find_spec("opentelemetry") is not None


def get_traceparent() -> str | None:
    """Return the W3C `traceparent` of the current span, or None if there is none."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return headers.get("traceparent")


def attach_traceparent(traceparent: str) -> None:
    """Make `traceparent` the current span of this asyncio task. An invalid one is ignored."""
    headers = {"traceparent": traceparent}
    context.attach(TraceContextTextMapPropagator().extract(headers, context.get_current()))


def flush_spans(provider: trace.TracerProvider | None) -> None:
    """Export the spans that `provider` has buffered, before the process may be killed. Blocks."""
    if force_flush := getattr(provider, "force_flush", None):  # only the SDK declares it
        force_flush()
