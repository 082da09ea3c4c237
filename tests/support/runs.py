"""Waiting for the events of a run."""

from contextlib import aclosing


async def wait_for_event(run, name, **attributes):
    """Return the first event of `run` that has this `name` and these `attributes`."""
    async with aclosing(run.events()) as events:
        async for event in events:
            is_match = all(getattr(event, key, None) == value for key, value in attributes.items())
            if event.event == name and is_match:
                return event
    raise AssertionError(f"the run ended without {name} {attributes}")


async def wait_for_status(run, status):
    await wait_for_event(run, "run_status_changed", status=status)
