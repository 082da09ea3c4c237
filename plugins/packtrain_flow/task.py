"""The `flow` task."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, field_validator

from packtrain import Context, TaskType
from packtrain.model.base.error_collector import ErrorCollector
from packtrain_flow.definition.empty_sources import protect_replaced_targets
from packtrain_flow.definition.step_definition import Step, get_type_keys
from packtrain_flow.definition.step_graph import resolve_step_inputs
from packtrain_flow.runner import plan_flow
lazy from packtrain_flow.definition.source_replacement import replace_source


class Flow(TaskType):
    """Moves rows through named steps. A step reads the previous one, unless it names an `input`."""

    whole_form = "steps"
    checks_in_run = True

    steps: dict[str, Step] = Field(min_length=1)

    @field_validator("steps", mode="wrap")
    @classmethod
    def _validate_step_graph(cls, raw_steps: Any, build_steps: Callable[[Any], Any]) -> Any:
        """Validate the graph on `raw_steps`, since some settings are evaluated only in a run."""
        errors = ErrorCollector()
        with errors.capture():
            steps = build_steps(raw_steps)
        if isinstance(raw_steps, dict):
            with errors.capture():
                resolve_step_inputs(raw_steps)
        errors.raise_if_any()
        return steps

    @classmethod
    def get_inner_steps(cls, raw_settings: Any) -> dict[str, tuple[str, list[str]]]:
        """Return the type key and the input names of each step in `raw_settings`."""
        raw_steps = raw_settings.steps if isinstance(raw_settings, Flow) else raw_settings
        if not isinstance(raw_steps, dict):
            return {}
        steps = {str(name): step for name, step in raw_steps.items()}
        return {
            name: (get_type_keys(steps[name])[0], [source.qualified_name for source in sources])
            for name, sources in resolve_step_inputs(steps).items()
        }

    @classmethod
    def replace_inner_step(cls, raw_settings: Any, name: str, replacement: Any) -> Any:
        """Return the steps with `replacement` as the source of the `read` step `name`."""
        return {**raw_settings, name: replace_source(raw_settings[name], replacement)}

    async def check(self, ctx: Context) -> None:
        """Plan the flow without running it."""
        async with plan_flow(protect_replaced_targets(self.steps), ctx):
            pass

    async def run(self, ctx: Context) -> None:
        """Plan the flow and run it."""
        async with plan_flow(protect_replaced_targets(self.steps), ctx) as runner:
            await runner.run()
