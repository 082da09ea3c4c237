"""The triggers of jobs: a file that arrives, other jobs that finish, or a signal."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Literal, Self, Unpack

from pydantic import Field, model_validator

from packtrain.model.base.definition import Definition
from packtrain.model.base.field_types import Duration, Text
from packtrain.model.key_types import NameList
from packtrain.model.signals import SignalName

if TYPE_CHECKING:
    from packtrain.model import keywords


class Trigger(Definition):
    """Starts a job when a `file` arrives, every `job` has ended with `status`, or on a `signal`."""

    file: Text | None = Field(None, min_length=1)
    stable_for: Duration = 5.0
    job: NameList = ()
    status: Literal["succeeded", "failed", "finished"] = "succeeded"
    signal: SignalName | None = None

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[keywords.TriggerKeys]) -> None: ...

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if sum(map(bool, (self.file, self.job, self.signal))) != 1:
            raise ValueError("expected exactly one of file, job, signal")
        if "stable_for" in self.model_fields_set and not self.file:
            raise ValueError("'stable_for' requires 'file'")
        if "status" in self.model_fields_set and not self.job:
            raise ValueError("'status' requires 'job'")
        return self

    @property
    def key(self) -> str:
        """Identifies the trigger among those of its job. The state file stores it."""
        if self.file:
            return f"file {self.file}"
        if self.signal:
            return f"signal {self.signal}"
        return f"job {self.status} {' '.join(sorted(self.job))}"


def find_trigger_cycle(causes_by_job: Mapping[str, Collection[str]]) -> list[str]:
    """Return jobs that each trigger the next, ending with the first, or an empty list."""
    try:
        TopologicalSorter(causes_by_job).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
