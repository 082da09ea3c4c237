"""The request that a `RunQueued` event stores."""

from dataclasses import dataclass
from typing import Self, cast

from packtrain.errors import RefusedError
from packtrain.events import RunQueued
from packtrain.model import Secret
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.request import Request
from packtrain.state.journal.queries import History, RunSummary


@dataclass(frozen=True, kw_only=True)
class QueuedRequest:
    """The `options` of a queued start or, if `resume` is set, of a queued resume."""

    options: Request
    resume: ResumeRequest | None

    @classmethod
    def from_event(cls, event: RunQueued) -> Self:
        """Parse `event.request`, or raise RefusedError if it cannot be decrypted."""
        stored = event.request
        if not isinstance(stored["options"], Secret):
            raise RefusedError("the queued request cannot be decrypted; was the key file replaced?")
        resume = None
        if "resume" in stored:
            resume = ResumeRequest(id=event.run, expected_status="queued", **stored["resume"])
        return cls(options=cast(Request, dict(stored["options"].value)), resume=resume)

    def apply_overrides(self, overrides: Request) -> Request:
        """Return `options`, updated with the non-empty items of `overrides`."""
        request = {**self.options, **{key: value for key, value in overrides.items() if value}}
        stored_parameters = self.options.get("parameters") or {}
        request["parameters"] = {**stored_parameters, **(overrides.get("parameters") or {})}
        return cast(Request, request)


async def find_unstarted_request(history: History, resume: ResumeRequest) -> RunQueued:
    """Return the event that queued the run of `resume`, which has never started."""
    if resume.done or resume.redo:
        raise RefusedError(f"run {resume.id} has not started, so it has no task to mark")
    events = [event async for event in history.read_events(resume.id, include_logs=False)]
    return next(event for event in events if isinstance(event, RunQueued))


def get_name_in_project(run: RunSummary) -> str:
    """Return the name that selects the job or package of `run` in its project."""
    return run.job or f"packages/{run.package}"
