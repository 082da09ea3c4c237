"""Fire times across clock changes, compared with a simulated clock; and the machine's zone."""

import pickle
from datetime import UTC, datetime, time, timedelta
from functools import cache
from itertools import takewhile
from pathlib import Path
from zoneinfo import TZPATH, ZoneInfo

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from packtrain.errors import RefusedError
from packtrain.model import Schedule
from packtrain.model.fire_times import get_next_occurrence, iter_fire_times, to_utc
from packtrain.model.values.serialization import decode_value, encode_value

TICK = timedelta(minutes=5)
TICK_COUNT = 4 * 24 * 12
TRANSITIONS = [
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    ("Australia/Lord_Howe", "2027-10-03"),  # 30 minutes
    ("Australia/Lord_Howe", "2027-04-04"),
    ("America/Santiago", "2027-09-05"),  # skips 00:00
    ("America/Santiago", "2027-04-04"),  # repeats 23:00
    ("America/Havana", "2027-11-07"),  # repeats 00:00
    ("America/Nuuk", "2027-03-28"),  # skips 23:00
    ("Pacific/Chatham", "2027-09-26"),  # at 02:45
    ("Antarctica/Troll", "2027-10-31"),  # two hours
    ("Pacific/Apia", "2011-12-30"),  # skips a day
]
HOURS_BY_FIELD = {
    "*": range(24),
    "0-23": range(24),
    "*/2": range(0, 24, 2),
    "1-3": (1, 2, 3),
    "0,23": (0, 23),
    **{str(hour): (hour,) for hour in (0, 1, 2, 3, 23)},
}
MINUTES_BY_FIELD = {"0": (0,), "30": (30,), "*/15": (0, 15, 30, 45), "10,50": (10, 50)}
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


@cache
def simulate_clock(zone_name, day):
    """Return each tick around `day`: its UTC time, its local time, and the local times that the
    clock reaches or passes for the first time."""
    start = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=2)
    ticks = []
    latest = None
    for index in range(TICK_COUNT):
        timestamp = start + TICK * index
        local = timestamp.astimezone(ZoneInfo(zone_name)).replace(tzinfo=None)
        latest = latest or local - TICK
        reached = []
        while latest < local:
            latest += TICK
            reached.append(latest)
        ticks.append((timestamp, local, reached))
    return ticks


@st.composite
def draw_timing(draw):
    """Return the keys of a schedule, its times of day, and whether it follows elapsed time."""
    kind = draw(st.sampled_from(["cron", "cron_with_seconds", "at", "every", "between"]))
    if kind == "every":
        minutes = draw(st.sampled_from([5, 15, 30, 90, 120, 180, 1440]))
        times = {time(*divmod(offset, 60)) for offset in range(0, 1440, minutes)}
        return {"every": f"{minutes}m"}, times, minutes <= 60
    if kind == "between":
        times = {time(0, 30), time(2), time(3, 30)}
        return {"every": "90m", "between": ["00:30", "04:00"]}, times, False
    hour_field = draw(st.sampled_from(list(HOURS_BY_FIELD)))
    minute_field = draw(st.sampled_from(list(MINUTES_BY_FIELD)))
    hours = HOURS_BY_FIELD[hour_field]
    times = {time(hour, minute) for hour in hours for minute in MINUTES_BY_FIELD[minute_field]}
    if kind == "at":
        return {"at": sorted(times)}, times, False
    seconds_field = "0 " if kind == "cron_with_seconds" else ""
    return {"cron": f"{seconds_field}{minute_field} {hour_field} * * *"}, times, len(hours) == 24


@settings(max_examples=400, derandomize=True)
@given(
    draw_timing(),
    st.sampled_from(TRANSITIONS),
    st.sampled_from([WEEKDAYS, ("sat",), ("sun",)]),
    st.integers(0, 650),
)
@example(({"cron": "*/30 2 * * *"}, {time(2), time(2, 30)}, False), TRANSITIONS[0], WEEKDAYS, 0)
@example(({"cron": "0 30 2 * * *"}, {time(2, 30)}, False), TRANSITIONS[1], WEEKDAYS, 590)
def test_fire_times_match_simulated_clock(timing, transition, days, start_index):
    keys, times_of_day, is_elapsed_time = timing
    ticks = simulate_clock(*transition)[start_index:]
    expected = []
    for timestamp, local, reached in ticks[1:]:
        candidates = [local] if is_elapsed_time else reached
        if any(
            candidate.time() in times_of_day and WEEKDAYS[candidate.weekday()] in days
            for candidate in candidates
        ):
            expected.append(timestamp)
    schedule = Schedule(timezone=transition[0], days=days, **keys)
    fire_times = map(to_utc, iter_fire_times(schedule, ticks[0][0]))
    assert list(takewhile(lambda timestamp: timestamp <= ticks[-1][0], fire_times)) == expected


def test_next_occurrence_is_not_in_past_during_repeated_hour():
    after = datetime(2027, 10, 31, 2, 10, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert get_next_occurrence(time(2, 30), after) == datetime(2027, 11, 1, 1, 30, tzinfo=UTC)


def get_first_fire_time():
    return next(iter_fire_times(Schedule(at="02:30"), datetime(2027, 3, 27, 12, tzinfo=UTC)))


@pytest.mark.parametrize(
    ("tz_value", "expected"),
    [
        ("UTC0", "2027-03-28T02:30:00+00:00"),
        ("<+0530>-5:30", "2027-03-28T02:30:00+05:30"),
        ("CET-1CEST,M3.5.0,M10.5.0/3", "2027-03-28T03:00:00+02:00"),
        (":Europe/Berlin", "2027-03-28T03:00:00+02:00"),
        (f":{Path(TZPATH[0], 'Asia/Tokyo')}", "2027-03-28T02:30:00+09:00"),
    ],
)
def test_default_timezone_follows_tz_variable(monkeypatch, tz_value, expected):
    monkeypatch.setenv("TZ", tz_value)
    fire_time = get_first_fire_time()
    assert fire_time.isoformat() == expected
    assert pickle.loads(pickle.dumps(fire_time)).isoformat() == expected
    assert decode_value(encode_value(fire_time)).isoformat() == expected


@pytest.mark.parametrize("tz_value", ["Europe/Berln", "/no/such/file", "../x", "CET-1CEST,M99"])
def test_invalid_tz_variable_is_named(monkeypatch, tz_value):
    monkeypatch.setenv("TZ", tz_value)
    with pytest.raises(RefusedError, match=f"TZ='{tz_value}' is not a valid time zone"):
        get_first_fire_time()
