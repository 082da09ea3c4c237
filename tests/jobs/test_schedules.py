"""The fire times of schedules, and how a scheduler on a manual clock runs or skips them."""

from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.daemon.scheduling.job_scheduler import JobScheduler
from packtrain.model import Schedule
from packtrain.model.fire_times import get_last_fire_times, iter_fire_times, to_utc

# Zone; spring date, a time that it skips and its replacement; autumn date, a time that it repeats.
DST_CHANGES = [
    ("America/New_York", "2027-03-14", "02:30", "03:00", "2027-11-07", "01:30"),
    ("Europe/Vilnius", "2027-03-28", "03:30", "04:00", "2027-10-31", "03:30"),
    ("Australia/Lord_Howe", "2027-10-03", "02:15", "02:30", "2027-04-04", "01:45"),
    ("America/Santiago", "2027-09-05", "00:00", "01:00", "2027-04-03", "23:30"),
]


def list_fire_times(start, count, **keys):
    schedule = Schedule(**{"timezone": "UTC", **keys})
    return list(islice(iter_fire_times(schedule, datetime.fromisoformat(f"{start}+00:00")), count))


def create_daily_schedule(kind, clock):
    hour, minute = clock.split(":")
    return {"at": clock} if kind == "at" else {"cron": f"{int(minute)} {int(hour)} * * *"}


@pytest.mark.parametrize("kind", ["at", "cron"])
@pytest.mark.parametrize(
    ("zone", "spring", "skipped", "replacement", "autumn", "repeated"), DST_CHANGES
)
def test_daily_schedule_fires_once_on_each_dst_transition(
    kind, zone, spring, skipped, replacement, autumn, repeated
):
    for day, clock, expected in ((spring, skipped, replacement), (autumn, repeated, repeated)):
        start = (datetime.fromisoformat(day) - timedelta(days=2)).isoformat()
        fire_times = list_fire_times(start, 5, timezone=zone, **create_daily_schedule(kind, clock))
        (transition_time,) = (time for time in fire_times if f"{time:%F}" == day)
        assert (f"{transition_time:%H:%M}", transition_time.fold) == (expected, 0)
        # A query from inside the repeated hour does not return a second fire time for that day.
        query_time = (
            (to_utc(transition_time) + timedelta(minutes=29)).replace(tzinfo=None).isoformat()
        )
        assert (
            f"{list_fire_times(query_time, 1, timezone=zone, **create_daily_schedule(kind, clock))[0]:%F}"
            > day
        )


@pytest.mark.parametrize(
    ("zone", "spring", "autumn"), [(change[0], change[1], change[4]) for change in DST_CHANGES]
)
def test_short_interval_is_constant_across_dst_transitions(zone, spring, autumn):
    for day in (spring, autumn):
        start = (datetime.fromisoformat(day) - timedelta(days=1)).isoformat()
        fire_times = map(to_utc, list_fire_times(start, 300, timezone=zone, every="15m"))
        assert {later - earlier for earlier, later in pairwise(fire_times)} == {
            timedelta(minutes=15)
        }


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"every": "2h", "between": ["22:00", "04:00"]}, "Fri02:00 Fri04:00 Fri22:00 Sat00:00"),
        (
            {"every": "2h", "between": ["22:00", "02:00"], "days": "fri"},
            "Fri22:00 Sat00:00 Sat02:00 Fri22:00",
        ),
        ({"every": "1h30m", "between": ["08:00", "11:00"]}, "Fri08:00 Fri09:30 Fri11:00 Sat08:00"),
        ({"every": "30m", "between": ["08:00", "09:00"]}, "Fri08:00 Fri08:30 Fri09:00 Sat08:00"),
        (
            {"at": ["2:00PM", "10:00 am"], "days": ["mon", "Friday"]},
            "Fri10:00 Fri14:00 Mon10:00 Mon14:00",
        ),
        ({"cron": "0 9 * * 1"}, "Mon09:00 Mon09:00 Mon09:00 Mon09:00"),
        ({"every": "1d"}, "Sat00:00 Sun00:00 Mon00:00 Tue00:00"),
    ],
)
def test_schedule_keys_produce_expected_fire_times(keys, expected):
    assert (
        " ".join(f"{time:%a%H:%M}" for time in list_fire_times("2027-01-01T01:00", 4, **keys))
        == expected
    )


@given(
    st.sampled_from(
        [{"every": interval} for interval in ("7m", "5h", "2h", "20m", "2d")]
        + [{"at": "02:30"}, {"cron": "*/20 1-3 * * *"}]
    ),
    st.sampled_from([change[0] for change in DST_CHANGES]),
    st.sampled_from([day for change in DST_CHANGES for day in (change[1], change[4])]),
    st.integers(0, 30),
)
def test_fire_times_are_independent_of_query_time(keys, zone, day, index):
    schedule = Schedule(timezone=zone, **keys)
    start = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(hours=12)
    fire_times = list(map(to_utc, islice(iter_fire_times(schedule, start), 40)))
    assert fire_times == sorted(set(fire_times))
    assert (
        list(map(to_utc, islice(iter_fire_times(schedule, fire_times[index]), 5)))
        == fire_times[index + 1 : index + 6]
    )
    assert (
        list(map(to_utc, get_last_fire_times(schedule, start, fire_times[index], 3)))
        == fire_times[: index + 1][-3:]
    )


def test_schedule_command_lists_fire_times(project, project_directory):
    schedules = [{"at": "02:30", "timezone": "America/New_York"}, {"every": "1s", "enabled": False}]
    project(job={"schedules": schedules})
    output = project_directory.run_cli(
        "schedule", ".", "nightly", "--from", "2027-03-13T02:30", "--count", 3
    ).stdout
    assert output.split() == [
        "2027-03-13T02:30:00-05:00",
        "2027-03-14T03:00:00-04:00",
        "2027-03-15T02:30:00-04:00",
    ]


def create_hourly_schedule(**keys):
    return {"every": "1h", "timezone": "UTC", **keys}


async def test_paused_job_skips_fire_times_across_restart(project, scheduled):
    project(job={"schedules": create_hourly_schedule()})
    async with scheduled("01T09:30") as advance:
        await advance.runtime.launcher.repository.schedules.set_paused("dw/jobs/nightly", True)
        await advance("01T10:00")
    async with scheduled("01T11:30") as advance:
        await advance.runtime.launcher.repository.schedules.set_paused("dw/jobs/nightly", False)
        await advance("01T12:00")
    assert scheduled.fired == ["01T12:00"]
    assert scheduled.skips == [
        (time, time, "the job was paused") for time in ("01T10:00", "01T11:00")
    ]


async def test_scheduler_tolerates_short_delay_and_ignores_disabled_schedule(project, scheduled):
    project(
        job={
            "schedules": [
                create_hourly_schedule(catch_up="none"),
                {"every": "1s", "enabled": False},
            ]
        }
    )
    async with scheduled("01T09:30") as advance:
        await advance("01T09:59", "01T10:00", "01T10:30", "01T11:00:40")
    assert (scheduled.fired, scheduled.skips) == (["01T10:00", "01T11:00"], [])


@pytest.mark.parametrize("cause", ["downtime", "jump"])
@pytest.mark.parametrize(
    ("catch_up", "fired", "skipped"),
    [
        ("latest", "12", ("01T10:00", "01T11:00")),
        ("all", "10 11 12", None),
        ("none", "", ("01T10:00", "01T12:00")),
    ],
)
async def test_missed_fire_times_are_caught_up_or_recorded(
    project, scheduled, cause, catch_up, fired, skipped
):
    project(job={"schedules": create_hourly_schedule(catch_up=catch_up)})
    async with scheduled("01T09:30") as advance:
        if cause == "jump":
            await advance("01T12:30")
    for _ in range(2):
        async with scheduled("01T12:30"):
            pass
    assert scheduled.fired == [f"01T{hour}:00" for hour in fired.split()]
    assert scheduled.skips == ([(*skipped, "it was missed")] if skipped else [])


async def test_clock_set_back_neither_repeats_nor_blocks_runs(project, scheduled):
    project(job={"schedules": create_hourly_schedule()})
    async with scheduled("01T09:30") as advance:
        await advance(
            "01T10:00", "01T09:45", "01T10:00", "2029-06-20T05:10:00+00:00", "01T10:30", "01T11:00"
        )
    assert scheduled.fired == ["01T10:00", "20T05:00", "01T11:00"]


@pytest.mark.parametrize(
    ("overlap", "fired"), [("skip", ["01T10:00"]), ("queue", ["01T10:00", "01T12:00"])]
)
async def test_overlap_policy_skips_or_queues_fire_time(
    project, scheduled, project_directory, overlap, fired
):
    project(
        {"t": {"wait": {"file": "go", "every": "5ms", "stable_for": 0}}},
        {"schedules": create_hourly_schedule(), "overlap": overlap},
    )
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00", "01T11:00", "01T12:00", wait=False)
        project_directory.write("go", "")
        await advance(None)
    assert (scheduled.fired, scheduled.skips[0]) == (
        fired,
        ("01T11:00", "01T11:00", "the job was still running"),
    )


async def test_fire_time_during_manual_run_is_skipped(project, scheduled):
    target = project({"t": {"wait": "1h"}}, {"schedules": create_hourly_schedule()})
    async with scheduled("01T09:30") as advance:
        manual = await advance.runtime.start(target)
        await advance("01T10:00")
    assert manual.id in scheduled.skips[0][2]


@pytest.mark.parametrize(
    ("policy", "runs", "skips"),
    [
        ("fresh", [("01T10:00", "failed"), ("01T11:00", "failed"), ("01T12:00", "succeeded")], 0),
        ("resume", [("01T10:00", "succeeded"), ("01T12:00", "succeeded")], 1),
        ("hold", [("01T10:00", "failed")], 2),
    ],
)
async def test_after_failure_policy_determines_next_runs(
    project, scheduled, project_directory, policy, runs, skips
):
    project(
        {"t": {"python": "steps:gate"}},
        {"schedules": create_hourly_schedule(), "after_failure": policy},
    )
    async with scheduled("01T09:30") as advance:
        await advance("01T10:00", "01T11:00")
        project_directory.write("open", "")
        await advance("01T12:00")
    assert (scheduled.runs, len(scheduled.skips)) == (runs, skips)


async def test_load_error_is_recorded_as_failed_run_and_resumes_after_fix(
    project, scheduled, project_directory
):
    project(job={"schedules": create_hourly_schedule()})
    async with scheduled("01T09:30") as advance:
        project_directory.write("packages/load.yaml", "taks: {}")
        await advance("01T10:00")
        (failed,) = await advance.runtime.runs()
        assert (failed.status, "did you mean 'tasks'" in failed.error.message) == ("failed", True)
        project(job={"schedules": create_hourly_schedule()})
        assert (await advance.runtime.resume()).status == "succeeded"
    assert project.notes() == ["t"]


async def test_scheduler_logs_unexpected_error_and_continues(
    project, scheduled, monkeypatch, caplog
):
    def raise_error(*arguments):
        raise ZeroDivisionError

    project(job={"schedules": create_hourly_schedule()})
    async with scheduled("01T09:30") as advance:
        with monkeypatch.context() as patch:
            patch.setattr(JobScheduler, "is_due", raise_error)
            await advance("01T09:45")
        await advance("01T10:00")
    assert scheduled.runs == [("01T10:00", "succeeded")]
    [record] = caplog.records
    assert record.exc_info[0] is ZeroDivisionError
