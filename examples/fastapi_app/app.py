"""A FastAPI application that starts runs, streams their events and takes approvals.

Run it from this directory with `uvicorn app:app --workers 2`. It has no authentication.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Header, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from packtrain import Daemon, RefusedError, Run, UnknownRunError

PROJECT_DIRECTORY = Path(__file__).parent / "shop"

# Each uvicorn worker has its own daemon. The leader executes the runs, and all of them accept
# requests.
daemon = Daemon(PROJECT_DIRECTORY / ".packtrain/state.db")


@asynccontextmanager
async def open_daemon(_: FastAPI) -> AsyncIterator[None]:
    async with daemon:
        await daemon.deploy(PROJECT_DIRECTORY)
        yield


app = FastAPI(lifespan=open_daemon)


class Publication(BaseModel):
    month: str


class Decision(BaseModel):
    approved: bool
    comment: str = ""


@app.exception_handler(RefusedError)
async def report_rejection(_: Request, error: RefusedError) -> JSONResponse:
    status_code = 404 if isinstance(error, UnknownRunError) else 409
    return JSONResponse({"detail": str(error)}, status_code)


@app.get("/worker")
async def describe_worker() -> dict[str, Any]:
    return {"pid": os.getpid(), "is_leader": daemon.is_leader}


@app.post("/publications", status_code=202)
async def start_publication(
    publication: Publication, idempotency_key: Annotated[str | None, Header()] = None
) -> dict[str, str]:
    """Queue a run. A client that repeats its Idempotency-Key header gets the same run."""
    run = await daemon.enqueue(
        "shop", "publish", parameters={"month": publication.month}, idempotency_key=idempotency_key
    )
    return {"run": run.id}


@app.get("/runs/{run_id}")
async def describe_run(run_id: str) -> dict[str, str]:
    summary = await daemon.runtime.summary(run_id)
    return {"run": summary.id, "status": summary.status}


@app.post("/runs/{run_id}/approval", status_code=204)
async def record_decision(run_id: str, decision: Decision) -> None:
    if decision.approved:
        await daemon.runtime.approve(run_id, comment=decision.comment)
    else:
        await daemon.runtime.reject(run_id, comment=decision.comment)


@app.websocket("/runs/{run_id}/events")
async def stream_events(websocket: WebSocket, run_id: str, after: int = 0) -> None:
    """Send the run's events until it ends. To reconnect, pass the last `sequence` as `after`."""
    run = await daemon.runtime.get(run_id)
    await websocket.accept()
    async with asyncio.TaskGroup() as task_group:
        sender = task_group.create_task(send_events(websocket, run, after))
        # A run can wait for days without an event, so only reading detects a disconnect.
        async for _ in websocket.iter_text():
            pass
        sender.cancel()


async def send_events(websocket: WebSocket, run: Run, after: int) -> None:
    with suppress(WebSocketDisconnect):
        async for event in run.events():
            if event.sequence and event.sequence > after:
                await websocket.send_json(event.as_dict())
        await websocket.close()
