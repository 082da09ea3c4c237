"""The effect of a loop's `max_errors` on the run of a job."""

import pytest


@pytest.mark.parametrize(
    ("max_errors", "expected_passes"), [(0, [1, 2, 3, 4]), (2, [1, 2, 3]), (1, [1])]
)
async def test_job_finishes_a_loop_that_tolerates_its_errors(
    project, persistent_runtime, max_errors, expected_passes
):
    check = {"after": "note", "process": ["test", {"expr": "(DT_WSTR,9)(@n % 2)"}, "=", "0"]}
    body = {"note": {"python": "steps:note"}, "check": check}
    loop = {"max_errors": max_errors, "foreach": {"items": [1, 2, 3, 4], "as": "n", "tasks": body}}
    result = await persistent_runtime.run(project({"each": loop}), "nightly")
    assert result.status == "failed"
    assert project.notes() == [f"each[{number}]/note" for number in expected_passes]
