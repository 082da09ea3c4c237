"""The routes for signals, approvals and the tasks that wait for them."""

from typing import Any

from pydantic import Field, StrictBool

from packtrain.daemon.api.endpoint import Endpoint, PageQuery
from packtrain.model import Settings
from packtrain.model.signals import SignalName
from packtrain.runtime import Runtime
from packtrain.state.coordination.waits import PendingWait


class SignalRequest(Settings):
    """The signal `name`, with its `payload`."""

    name: SignalName
    payload: dict[str, Any] = Field(default_factory=dict)
    key: str | None = Field(None, description="A repeated name and key is ignored")


class DecisionRequest(Settings):
    """The answer to the approval task `path`."""

    path: str | None = Field(None, description="Optional if the run has one pending approval")
    approved: StrictBool
    comment: str = ""


class WaitQuery(PageQuery):
    """A query for the waits of `run`, or of all runs."""

    run: str | None = None


class SignalRoutes:
    """The endpoints that continue the waiting runs on the state file of `runtime`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.endpoints = [
            Endpoint("POST", "/api/signals", "signal", self.send_signal, SignalRequest),
            Endpoint("POST", "/api/runs/{id}/approvals", "decide", self.decide, DecisionRequest),
            Endpoint("GET", "/api/waits", "waits", self.list_waits, WaitQuery, list[PendingWait]),
        ]

    async def send_signal(self, body: SignalRequest) -> dict[str, Any]:
        """Store a signal. `is_new` is false if it was ignored because of its key."""
        is_new = await self._runtime.send_signal(body.name, body.payload, key=body.key)
        return {"name": body.name, "is_new": is_new}

    async def decide(self, body: DecisionRequest, run_id: str) -> dict[str, Any]:
        """Approve or reject the request of an approval task."""
        answer = self._runtime.approve if body.approved else self._runtime.reject
        path = await answer(run_id, body.path, comment=body.comment)
        return {"path": path, "approved": body.approved}

    async def list_waits(self, query: WaitQuery) -> list[PendingWait]:
        """List the tasks that wait for a signal or an approval, oldest first."""
        pending_waits = await self._runtime.list_waits(query.run)
        return pending_waits[: query.limit]
