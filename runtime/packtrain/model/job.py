"""Jobs, which run a package with an order, retries, schedules and notifications."""

import re
from collections.abc import Mapping
from datetime import datetime, time
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
lazy from cronsim import CronSim, CronSimError

from packtrain.errors import format_unknown_name
from packtrain.model.base.definition import Definition
from packtrain.model.base.field_types import Duration, Frozen
from packtrain.model.key_types import NameList, Tree, create_list_validator, create_mapping_field
from packtrain.model.notification import Notify
from packtrain.model.package import SchedulingPolicy
from packtrain.model.trigger import Trigger

if TYPE_CHECKING:
    from packtrain.model import keywords

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MAX_RESUMES = 3
"""The limit on automatic resumes of one interrupted run, which may itself cause the crash."""


def _parse_time_of_day(raw_value: Any) -> time:
    if isinstance(raw_value, time):
        return raw_value
    error = ValueError(f"'{raw_value}' is not a time of day; write it like 02:30 or 22:00")
    pattern = r"(\d\d?)(?::(\d\d)(?::(\d\d))?|(?= ?[ap]m)) ?([ap]m)?"
    match = re.fullmatch(pattern, str(raw_value).lower())
    if not match:
        raise error
    hour, minute, second = (int(part or 0) for part in match.groups()[:3])
    if meridiem := match[4]:
        if not 1 <= hour <= 12:
            raise error
        hour %= 12
        if meridiem == "pm":
            hour += 12
    if hour > 23 or minute > 59 or second > 59:
        raise error
    return time(hour, minute, second)


def _parse_weekday(raw_value: Any) -> int:
    name = str(raw_value).lower()
    for number, weekday in enumerate(_WEEKDAYS):
        if len(name) >= 3 and weekday.startswith(name):
            return number
    raise ValueError(format_unknown_name("day", raw_value, (weekday[:3] for weekday in _WEEKDAYS)))


def _validate_timezone(name: str) -> str:
    try:
        return str(ZoneInfo(name))
    except KeyError, ValueError, OSError:
        raise ValueError(format_unknown_name("time zone", name, available_timezones())) from None


def _validate_cron(text: str) -> str:
    try:
        CronSim(text, datetime.now())
    except CronSimError as error:
        raise ValueError(f"'{text}' is not a cron line such as '0 2 * * *': {error}") from None
    return text


type TimeOfDay = Annotated[
    time, PlainValidator(_parse_time_of_day), WithJsonSchema({"type": "string"})
]
type _Weekday = Annotated[int, PlainValidator(_parse_weekday), WithJsonSchema({"type": "string"})]


class Schedule(Definition):
    """When a job starts: at an interval (`every`), at times of day (`at`) or by `cron`."""

    every: Duration | None = None
    between: tuple[TimeOfDay, TimeOfDay] | None = None
    at: Annotated[tuple[TimeOfDay, ...], create_list_validator(str)] = ()
    cron: Annotated[str, AfterValidator(_validate_cron)] | None = None
    days: Annotated[tuple[_Weekday, ...], create_list_validator(str), Field(min_length=1)] = tuple(
        range(7)
    )
    timezone: Annotated[str, AfterValidator(_validate_timezone)] | None = None
    enabled: bool = True
    catch_up: Literal["latest", "all", "none"] = "latest"

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[keywords.ScheduleKeys]) -> None: ...

    @model_validator(mode="after")
    def _validate_timing(self) -> Self:
        if (self.every is not None) + bool(self.at) + (self.cron is not None) != 1:
            raise ValueError("expected exactly one of every, at, cron")
        if self.every is not None and (self.every < 1 or self.every % 1):
            raise ValueError("'every' is a whole number of seconds, from 1s up")
        if self.between and (self.every is None or self.every > 86400):
            raise ValueError("'between' goes with an 'every' of a day or less")
        return self


class Job(Definition):
    """A package with its parameters, failure policy, schedules, triggers and notifications."""

    short_form = "package"

    package: str
    only: NameList = ()
    skip: NameList = ()
    parameters: Annotated[Mapping[str, Tree], Frozen] = create_mapping_field()
    on_failure: Literal["fail_package", "continue", "retry_step"] = "fail_package"
    retries: int | None = Field(None, ge=0)
    retry_wait: Duration = 0.0
    after_failure: Literal["resume_if_committed", "resume", "hold", "fresh"] = "resume_if_committed"
    on_interrupt: Literal["stop", "resume"] = "resume"
    overlap: Literal["skip", "queue"] = "skip"
    order: SchedulingPolicy | None = None
    max_threads: int | None = Field(None, ge=1)
    pool: str | None = None
    notify: Notify | None = None
    finish_by: TimeOfDay | None = None
    schedules: Annotated[tuple[Schedule, ...], create_list_validator(Schedule)] = ()
    triggers: Annotated[tuple[Trigger, ...], create_list_validator(Trigger)] = ()

    if TYPE_CHECKING:

        def __init__(self, first: str = ..., /, **keys: Unpack[keywords.JobKeys]) -> None: ...

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if self.retries and self.on_failure != "retry_step":
            raise ValueError("'retries' takes effect only with on_failure: retry_step")
        keys = [trigger.key for trigger in self.triggers]
        for key in keys:
            if keys.count(key) > 1:
                raise ValueError(f"the trigger '{key}' is listed twice")
        if self.finish_by and not (self.notify and self.notify.failure):
            raise ValueError("'finish_by' needs someone to tell: name them in notify.failure")
        return self

    def should_auto_resume(self, status: str, attempt: int) -> bool:
        """Return whether a run whose `attempt` ended with `status` is resumed automatically."""
        return self.on_interrupt == "resume" and status == "interrupted" and attempt <= MAX_RESUMES
