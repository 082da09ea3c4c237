"""Protection of replaced targets from source files that have no content."""

from collections.abc import Mapping

from packtrain_flow.definition.step_definition import Step
from packtrain_flow.definition.step_graph import resolve_step_inputs
from packtrain_flow.execution.step_context import ERRORS
from packtrain_flow.execution.step_type import get_raw_setting
from packtrain_flow.files import ReadFile


def protect_replaced_targets(steps: Mapping[str, Step]) -> Mapping[str, Step]:
    """Return `steps`, with `allow_empty` defaulting to False in reads that feed a replacement."""
    protected = dict(steps)
    for name, step in steps.items():
        read = step.read
        if not isinstance(read, ReadFile) or read.file is None or read.allow_empty is not None:
            continue
        # SSIS overwrites a flat file from an empty source, and has no mode that replaces a table.
        include_files = not read.lenient
        consumers = _find_consumers(steps, name)
        if any(_replaces_target(consumer, include_files=include_files) for consumer in consumers):
            strict_read = read.model_copy(update={"allow_empty": False})
            protected[name] = step.model_copy(update={"read": strict_read})
    return protected


def _find_consumers(steps: Mapping[str, Step], source_name: str) -> list[Step]:
    """Return step `source_name` and the steps downstream of it, other than through `errors`."""
    names = {source_name}
    for name, sources in resolve_step_inputs(steps).items():
        if any(source.step in names and source.output != ERRORS for source in sources):
            names.add(name)
    return [steps[name] for name in names]


def _replaces_target(step: Step, *, include_files: bool) -> bool:
    mode = get_raw_setting(step.write, "mode")
    if get_raw_setting(step.write, "file") is not None:
        return include_files and mode != "append"
    return get_raw_setting(step.write, "table") is not None and mode == "replace"
