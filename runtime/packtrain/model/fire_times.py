"""When a schedule fires. Times are compared in UTC, since local clocks repeat and skip."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from heapq import merge
from itertools import count, groupby, takewhile
from zoneinfo import ZoneInfo

lazy from cronsim import CronSim

from packtrain.model.job import Schedule
from packtrain.model.machine_timezone import get_machine_timezone

_DAY = timedelta(days=1)
_HOUR = timedelta(hours=1)
_SECOND = timedelta(seconds=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Ends the search for a schedule whose days never coincide with its times.
_HORIZON = timedelta(days=366 * 30)


def get_timezone(schedule: Schedule | None) -> tzinfo:
    """Return the time zone of `schedule`, or the machine's if it names none."""
    if schedule and schedule.timezone:
        return ZoneInfo(schedule.timezone)
    return get_machine_timezone()


def to_utc(timestamp: datetime) -> datetime:
    return timestamp.astimezone(UTC)


def resolve_local_time(day: date, time_of_day: time, zone: tzinfo) -> datetime:
    """Return the UTC timestamp of `time_of_day` on `day` in `zone`.

    A time that occurs twice means the first occurrence. A skipped one means the end of the gap.
    """
    local = datetime.combine(day, time_of_day)
    timestamp = to_utc(local.replace(tzinfo=zone))
    # For a skipped time, the two folds give timestamps on opposite sides of the transition.
    before_gap = to_utc(local.replace(tzinfo=zone, fold=1))
    if before_gap >= timestamp:
        return timestamp
    seconds_to_transition = bisect_left(
        range((timestamp - before_gap) // _SECOND),
        local,
        key=lambda seconds: _to_local_time(before_gap + _SECOND * seconds, zone),
    )
    return before_gap + _SECOND * seconds_to_transition


def _to_local_time(timestamp: datetime, zone: tzinfo) -> datetime:
    return timestamp.astimezone(zone).replace(tzinfo=None, fold=0)


def get_next_occurrence(time_of_day: time, after: datetime) -> datetime:
    """Return the first `time_of_day` later than `after`, in the time zone of `after`."""
    assert after.tzinfo
    timestamp = resolve_local_time(after.date(), time_of_day, after.tzinfo)
    if timestamp > to_utc(after):
        return timestamp
    return resolve_local_time(after.date() + _DAY, time_of_day, after.tzinfo)


def iter_fire_times(schedule: Schedule, after: datetime) -> Iterator[datetime]:
    """Yield the fire times of `schedule` later than `after`, in the schedule's time zone."""
    zone = get_timezone(schedule)
    previous = to_utc(after)
    for timestamp in _iter_candidates(schedule, previous, zone):
        if timestamp > previous:
            previous = timestamp
            yield timestamp.astimezone(zone)


def merge_fire_times(schedules: Iterable[Schedule], after: datetime) -> Iterator[datetime]:
    """Return the fire times of all `schedules` later than `after`, sorted and deduplicated."""
    merged = merge(*(iter_fire_times(schedule, after) for schedule in schedules), key=to_utc)
    return (next(duplicates) for _, duplicates in groupby(merged, to_utc))


def get_last_fire_times(
    schedule: Schedule, after: datetime, until: datetime, max_count: int
) -> list[datetime]:
    """Return the last `max_count` fire times later than `after`, up to `until` inclusive.

    The search window doubles backwards from `until`, so a long span is not enumerated.
    """
    for exponent in count():
        start = max(after, until - timedelta(minutes=2**exponent))
        fire_times = list(
            takewhile(
                lambda fire_time: to_utc(fire_time) <= until, iter_fire_times(schedule, start)
            )
        )
        if len(fire_times) >= max_count or start == after:
            break
    return fire_times[-max_count:]


def _iter_candidates(schedule: Schedule, after: datetime, zone: tzinfo) -> Iterator[datetime]:
    """Yield fire times in UTC. They may repeat, and the first ones may not be after `after`."""
    interval = timedelta(seconds=schedule.every or 0)
    if schedule.cron:
        yield from _iter_cron_candidates(schedule, after, zone)
    elif interval and not schedule.between and _DAY % interval and interval % _DAY:
        # Neither a divisor nor a multiple of a day, so it does not restart at midnight.
        for index in range((after - _EPOCH) // interval, (after + _HORIZON - _EPOCH) // interval):
            timestamp = _EPOCH + interval * index
            if timestamp.astimezone(zone).weekday() in schedule.days:
                yield timestamp
    else:
        yesterday = after.astimezone(zone).date() - _DAY
        for offset in range(_HORIZON.days):
            day = yesterday + _DAY * offset
            if day.weekday() in schedule.days and day.toordinal() % max(1, interval.days) == 0:
                yield from _iter_day_candidates(schedule, day, after, zone)


def _iter_cron_candidates(schedule: Schedule, after: datetime, zone: tzinfo) -> Iterator[datetime]:
    """Return the UTC times of `schedule.cron`. It follows elapsed time if it matches every hour."""
    assert schedule.cron
    local_after = _to_local_time(after, zone)
    if len(CronSim(schedule.cron, local_after).hours) == 24:
        return merge(*(_iter_cron_fold(schedule, after, zone, fold) for fold in (0, 1)))
    matches = _iter_cron_matches(schedule, local_after)
    return (resolve_local_time(match.date(), match.time(), zone) for match in matches)


def _iter_cron_fold(
    schedule: Schedule, after: datetime, zone: tzinfo, fold: int
) -> Iterator[datetime]:
    """Yield the matches that exist in `zone`, in UTC. `fold` selects one of two occurrences."""
    offset = after.astimezone(zone).replace(fold=fold).utcoffset()
    assert offset is not None
    for match in _iter_cron_matches(schedule, after.replace(tzinfo=None) + offset):
        timestamp = to_utc(match.replace(tzinfo=zone, fold=fold))
        if _to_local_time(timestamp, zone) == match:
            yield timestamp


def _iter_cron_matches(schedule: Schedule, local_after: datetime) -> Iterator[datetime]:
    """Yield naive local times. With a time zone, `CronSim` skips and repeats some at a change."""
    assert schedule.cron
    for match in CronSim(schedule.cron, local_after):
        if match > local_after + _HORIZON:
            return
        if match.weekday() in schedule.days:
            yield match


def _iter_day_candidates(
    schedule: Schedule, day: date, after: datetime, zone: tzinfo
) -> Iterator[datetime]:
    """Return the fire times of `day`. A `between` window belongs to the day on which it starts."""
    if not schedule.every:
        return (resolve_local_time(day, time_of_day, zone) for time_of_day in sorted(schedule.at))
    interval = timedelta(seconds=schedule.every)
    start_time, end_time = schedule.between or (time.min, time(23, 59, 59))
    end_day = day
    if end_time < start_time:
        end_day += _DAY
    if interval > _HOUR:  # counted in local time, like a list of daily times
        start = datetime.combine(day, start_time)
        end = datetime.combine(end_day, end_time)
        local_times = (start + interval * index for index in range((end - start) // interval + 1))
        return (resolve_local_time(local.date(), local.time(), zone) for local in local_times)
    start = resolve_local_time(day, start_time, zone)
    if schedule.between:
        end = resolve_local_time(end_day, end_time, zone)
    else:
        end = resolve_local_time(day + _DAY, start_time, zone) - _SECOND
    first_index = max(0, (after - start) // interval)
    last_index = (end - start) // interval
    return (start + interval * index for index in range(first_index, last_index + 1))
