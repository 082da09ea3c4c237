"""Resolves which outputs each step reads. It uses only the definition, so errors have lines."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from packtrain.errors import format_unknown_name
from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.field_types import is_deferred
from packtrain_flow.definition.step_definition import get_type_keys, load_step_type
from packtrain_flow.execution.step_context import ERRORS, MAIN, format_output_name
from packtrain_flow.execution.step_type import get_raw_setting


class StepOutput(NamedTuple):
    """The output named `output` of the step named `step`."""

    step: str
    output: str

    @property
    def qualified_name(self) -> str:
        return format_output_name(self.step, self.output)


def resolve_step_inputs(steps: Mapping[Any, Any]) -> dict[str, list[StepOutput]]:
    """Return the outputs that each of `steps` reads, with the steps in topological order.

    `steps` contains `Step` objects or raw mappings. An invalid graph raises a `ValidationError`.
    """
    return _GraphResolver({str(name): step for name, step in steps.items()}).resolve()


class _GraphResolver:
    def __init__(self, steps: Mapping[str, Any]) -> None:
        self._steps = steps
        self._errors = ErrorCollector()
        self._inputs: dict[str, list[StepOutput]] = {}
        self._outputs = {name: self._get_outputs(name) for name in steps}
        self._has_unresolved_inputs = False

    def resolve(self) -> dict[str, list[StepOutput]]:
        previous_name = None
        for name in self._steps:
            self._inputs[name] = list(self._resolve_inputs(name, previous_name))
            previous_name = name
        if not self._has_unresolved_inputs and not self._errors:
            self._reject_unread_outputs()
        self._sort_topologically()
        self._errors.raise_if_any()
        return self._inputs

    def _get_outputs(self, name: str) -> dict[str, bool] | None:
        """Return whether each output of step `name` must be read.

        Return None for a malformed step, which the validation of `Step` reports.
        """
        step = self._steps[name]
        if "." in name:
            self._errors.add(f"the step name '{name}' cannot contain a dot", name)
        type_keys = get_type_keys(step)
        if len(type_keys) != 1:
            return None
        settings = get_raw_setting(step, type_keys[0])
        outputs = dict(load_step_type(type_keys[0]).get_outputs(settings))
        on_error = get_raw_setting(step, "on_error") or "fail"
        if on_error == "fail" and isinstance(settings, dict):
            on_error = settings.get("on_error", on_error)
        dispositions = (on_error, get_raw_setting(step, "on_truncation") or "fail")
        # A disposition that is an expression can evaluate to "redirect".
        can_redirect = any(value not in ("fail", "ignore", "cut") for value in dispositions)
        if can_redirect or get_raw_setting(step, "error_codes"):
            outputs[ERRORS] = "redirect" in dispositions
        return outputs

    def _resolve_inputs(self, name: str, previous_name: str | None) -> Iterator[StepOutput]:
        step = self._steps[name]
        type_keys = get_type_keys(step)
        if len(type_keys) != 1:
            self._has_unresolved_inputs = True
            return
        type_key = type_keys[0]
        step_type = load_step_type(type_key)
        input_name = get_raw_setting(step, "input")
        if not step_type.takes_input:
            if input_name is not None:
                self._errors.add(f"a {type_key} step takes no 'input'", name, "input")
        elif input_name is not None:
            yield from self._resolve_reference(input_name, name, "input")
        elif previous_name is None:
            message = "there is no step above this one to read; begin with a read step"
            self._errors.add(message, name)
        else:
            yield from self._resolve_reference(previous_name, name)
        for reference in step_type.get_extra_inputs(get_raw_setting(step, type_key)):
            yield from self._resolve_reference(reference, name, type_key)

    def _resolve_reference(self, reference: Any, *location: str) -> Iterator[StepOutput]:
        """Yield the output that `reference` names, or record an error at `location`."""
        if is_deferred(reference):
            self._has_unresolved_inputs = True
            return
        step_name, _, output = str(reference).partition(".")
        if step_name not in self._steps:
            self._errors.add(format_unknown_name("step", step_name, self._steps), *location)
            return
        outputs = self._outputs[step_name]
        if outputs is None or output in outputs:
            yield StepOutput(step_name, output)
            return
        if output == ERRORS:
            message = f"'{step_name}' has no errors output unless it sets on_error: redirect"
        elif output == "misses" and get_type_keys(self._steps[step_name]) == ["lookup"]:
            message = f"'{step_name}' has no misses output unless it sets on_miss: redirect"
        elif output == MAIN:
            message = f"'{step_name}' has no main output; name another input"
        else:
            valid_names = [format_output_name(step_name, name) for name in outputs]
            message = format_unknown_name("output", reference, valid_names)
        self._errors.add(message, *location)

    def _reject_unread_outputs(self) -> None:
        read_outputs = {source for sources in self._inputs.values() for source in sources}
        for name, outputs in self._outputs.items():
            for output, must_be_read in (outputs or {}).items():
                if must_be_read and StepOutput(name, output) not in read_outputs:
                    self._errors.add(
                        f"nothing reads {name}.{output}, so its rows would be lost; add a step "
                        f"with input: {name}.{output} that writes them, or only counts them",
                        name,
                    )

    def _sort_topologically(self) -> None:
        """Reorder `_inputs`, unless the order of the definition is already topological."""
        graph = {
            name: [source.step for source in sources] for name, sources in self._inputs.items()
        }
        indices = {name: index for index, name in enumerate(graph)}
        if all(indices[source] < indices[name] for name in graph for source in graph[name]):
            return
        try:
            order = TopologicalSorter(graph).static_order()
            self._inputs = {name: self._inputs[name] for name in order}
        except CycleError as error:
            cycle = error.args[1]
            self._errors.add(f"steps read each other in a cycle: {' -> '.join(cycle)}", cycle[0])
