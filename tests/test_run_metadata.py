"""The stored form of a run's request."""

from dataclasses import replace

import pytest

from packtrain import Package, RefusedError, Task
from packtrain.model.values.serialization import UnsavedValue
from packtrain.runtime.launch.run_metadata import RunMetadata


@pytest.fixture
async def started_event(persistent_runtime):
    package = Package(name="p", tasks={"t": Task(lambda ctx: None)})
    result = await persistent_runtime.run(package, max_threads=2, format_options={"key": "value"})
    events = [event async for event in persistent_runtime.history(result.id)]
    return events[0]


async def test_metadata_round_trips_through_the_journal(started_event):
    metadata = RunMetadata.from_event(started_event)
    assert metadata.to_stored() == started_event.request
    request = metadata.rebuild_request({})
    assert request["max_threads"] == 2
    assert request["format_options"] == {"key": "value"}


async def test_rebuild_request_requires_format_options_that_were_not_stored(started_event):
    metadata = replace(RunMetadata.from_event(started_event), format_options=UnsavedValue())
    with pytest.raises(RefusedError, match="format_options were not kept"):
        metadata.rebuild_request({})
    request = metadata.rebuild_request({"format_options": {"key": "new"}})
    assert request["format_options"] == {"key": "new"}
