"""The daemon's Prometheus metrics, which are read from the state file on each request."""

from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from packtrain.daemon.service import DaemonService
from packtrain.state.journal.queries import CLOSED_STATUSES
from packtrain.state.repository import StateRepository
from packtrain.state.subscription_store import SubscriptionStore

_JOB_LABELS = ("project", "job")
_MAX_UNDELIVERED_COUNT = 10_000


class _Snapshot(Collector):
    """The gauges of one request. The global registry is left to the host application."""

    def __init__(self) -> None:
        self._gauges: list[Metric] = []

    def add_gauge(self, name: str, help_text: str, *labels: str) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily(f"packtrain_{name}", help_text, labels=labels)
        self._gauges.append(gauge)
        return gauge

    def collect(self) -> Iterable[Metric]:
        return self._gauges


async def render_metrics(service: DaemonService) -> bytes:
    """Return the current metrics of `service` in the Prometheus text format."""
    repository = service.repository
    snapshot = _Snapshot()

    runs = snapshot.add_gauge("runs", "Runs in the history.", "status")
    for status, run_count in await repository.history.count_by_status():
        runs.add_metric([status], run_count)

    workers = snapshot.add_gauge("workers", "Runs in the daemon's workers now.")
    workers.add_metric([], service.worker_pool.active_count)

    undelivered = snapshot.add_gauge("undelivered_notifications", "Pending or failed permanently.")
    deliveries = await repository.outbox.list_deliveries(_MAX_UNDELIVERED_COUNT, undelivered=True)
    undelivered.add_metric([], len(deliveries))

    last_failed = snapshot.add_gauge(
        "job_last_failed",
        "1 if the job's last run ended without success and was not abandoned.",
        *_JOB_LABELS,
    )
    last_start = snapshot.add_gauge(
        "job_last_start_timestamp_seconds", "When the job's last run started.", *_JOB_LABELS
    )
    for run in await repository.history.list_latest_job_runs():
        labels = [run.project, str(run.job)]
        last_failed.add_metric(labels, not (run.is_in_progress or run.status in CLOSED_STATUSES))
        last_start.add_metric(labels, run.started.timestamp())

    next_fire_time = snapshot.add_gauge(
        "job_next_firing_timestamp_seconds", "When the job fires next.", *_JOB_LABELS
    )
    for job_scheduler in service.scheduler.job_schedulers.values():
        if job_scheduler.next_fire_time:
            labels = [job_scheduler.project_name, job_scheduler.job_name]
            next_fire_time.add_metric(labels, job_scheduler.next_fire_time.timestamp())

    await _add_subscription_gauges(snapshot, repository)
    await _add_pool_gauges(snapshot, repository)
    return generate_latest(snapshot)


async def _add_subscription_gauges(snapshot: _Snapshot, repository: StateRepository) -> None:
    lag = snapshot.add_gauge(
        "subscription_lag_events", "Journal entries past a named subscriber's cursor.", "name"
    )
    lag_seconds = snapshot.add_gauge(
        "subscription_lag_seconds", "The age of the first entry past the cursor.", "name"
    )
    for cursor in await SubscriptionStore(repository).list_cursors():
        lag.add_metric([cursor.name], cursor.lag)
        lag_seconds.add_metric([cursor.name], cursor.lag_seconds)


async def _add_pool_gauges(snapshot: _Snapshot, repository: StateRepository) -> None:
    used_slots = snapshot.add_gauge("pool_slots_used", "Slots of a pool that are held.", "pool")
    queue_length = snapshot.add_gauge("pool_queue_length", "Requests that await a slot.", "pool")
    for pool_name, size, request_count in await repository.pools.count_requests():
        used_slots.add_metric([pool_name], min(size, request_count))
        queue_length.add_metric([pool_name], max(0, request_count - size))
