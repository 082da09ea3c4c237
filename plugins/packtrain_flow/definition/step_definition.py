"""The definition of a step: one type key, and the keys that are common to all steps.

To add a step type, subclass `StepType` in a module of `steps` and add a field for it to `Step`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import GetJsonSchemaHandler, TypeAdapter, ValidationInfo, model_validator
from pydantic_core import core_schema

from packtrain_flow.data.error_output import ErrorSettings
from packtrain_flow.execution.step_type import StepType, get_raw_setting
lazy from packtrain_flow.steps.aggregate.step import Aggregate
lazy from packtrain_flow.steps.change_detection import Changes
lazy from packtrain_flow.steps.column_steps import Convert, Derive, Select
lazy from packtrain_flow.steps.dimension.step import Dimension
lazy from packtrain_flow.steps.join.step import Join
lazy from packtrain_flow.steps.lookup.step import Lookup
lazy from packtrain_flow.steps.pivot import Pivot
lazy from packtrain_flow.steps.python import Python
lazy from packtrain_flow.steps.read import Read
lazy from packtrain_flow.steps.routing import Count, Filter, Split
lazy from packtrain_flow.steps.sort import Merge, Sort
lazy from packtrain_flow.steps.sql_command import SqlCommand
lazy from packtrain_flow.steps.union import Union
lazy from packtrain_flow.steps.unpivot import Unpivot
lazy from packtrain_flow.steps.write import Write


@dataclass(frozen=True)
class _LazyStepType:
    """Validates a field as the class that `load` returns. A flow imports only the types it uses."""

    load: Callable[[], type[StepType]]

    def _validate(self, raw_settings: Any, info: ValidationInfo) -> StepType | None:
        if raw_settings is None:
            return None
        return self.load().model_validate(raw_settings, context=info.context)

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(self._validate)

    def __get_pydantic_json_schema__(self, _: object, handler: GetJsonSchemaHandler) -> Any:
        return handler(core_schema.nullable_schema(TypeAdapter(self.load()).core_schema))


class Step(ErrorSettings):
    """One step of a flow. Exactly one of its type keys, such as `read` or `derive`, is set."""

    input: str | None = None
    description: str | None = None

    read: Annotated[StepType | None, _LazyStepType(lambda: Read)] = None
    write: Annotated[StepType | None, _LazyStepType(lambda: Write)] = None
    derive: Annotated[StepType | None, _LazyStepType(lambda: Derive)] = None
    convert: Annotated[StepType | None, _LazyStepType(lambda: Convert)] = None
    select: Annotated[StepType | None, _LazyStepType(lambda: Select)] = None
    filter: Annotated[StepType | None, _LazyStepType(lambda: Filter)] = None
    split: Annotated[StepType | None, _LazyStepType(lambda: Split)] = None
    lookup: Annotated[StepType | None, _LazyStepType(lambda: Lookup)] = None
    union: Annotated[StepType | None, _LazyStepType(lambda: Union)] = None
    merge: Annotated[StepType | None, _LazyStepType(lambda: Merge)] = None
    sort: Annotated[StepType | None, _LazyStepType(lambda: Sort)] = None
    aggregate: Annotated[StepType | None, _LazyStepType(lambda: Aggregate)] = None
    join: Annotated[StepType | None, _LazyStepType(lambda: Join)] = None
    count: Annotated[StepType | None, _LazyStepType(lambda: Count)] = None
    pivot: Annotated[StepType | None, _LazyStepType(lambda: Pivot)] = None
    unpivot: Annotated[StepType | None, _LazyStepType(lambda: Unpivot)] = None
    sql: Annotated[StepType | None, _LazyStepType(lambda: SqlCommand)] = None
    changes: Annotated[StepType | None, _LazyStepType(lambda: Changes)] = None
    dimension: Annotated[StepType | None, _LazyStepType(lambda: Dimension)] = None
    python: Annotated[StepType | None, _LazyStepType(lambda: Python)] = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, raw_step: Any) -> Any:
        """Default the type's settings to `{}`, and move an `on_error` among them to the step."""
        type_keys = get_type_keys(raw_step)
        if not isinstance(raw_step, dict) or len(type_keys) != 1:
            return raw_step
        settings = raw_step[type_keys[0]]
        if settings is None:
            settings = {}
        if isinstance(settings, dict) and "on_error" in settings and "on_error" not in raw_step:
            settings = dict(settings)
            raw_step = {**raw_step, "on_error": settings.pop("on_error")}
        return {**raw_step, type_keys[0]: settings}

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        type_keys = get_type_keys(self)
        if len(type_keys) != 1:
            actual = " and ".join(type_keys) or f"none of {', '.join(_STEP_TYPES)}"
            raise ValueError(f"a step has exactly one type, but this has {actual}")
        type_key = type_keys[0]
        dispositions = self.action.dispositions
        if self.on_error not in dispositions:
            choices = " or ".join(dispositions)
            raise ValueError(f"on_error of a {type_key} step can be {choices}, not {self.on_error}")
        if self.on_truncation and not self.action.can_truncate:
            raise ValueError(f"a {type_key} step takes no 'on_truncation'")
        if get_raw_setting(self.python, "whole") and self.on_error != "fail":
            raise ValueError(
                f"whole: true needs on_error: fail, not {self.on_error}, "
                "since the function cannot be retried on parts of its input"
            )
        if self.error_codes and "redirect" not in dispositions:
            raise ValueError(f"a {type_key} step has no errors, so it takes no 'error_codes'")
        return self

    @property
    def action(self) -> StepType:
        """The value of the step's type key."""
        action: StepType = getattr(self, get_type_keys(self)[0])
        return action


_STEP_TYPES = frozendict(
    (key, metadata)
    for key, field in Step.model_fields.items()
    for metadata in field.metadata
    if isinstance(metadata, _LazyStepType)
)


def load_step_type(type_key: str) -> type[StepType]:
    """Import and return the class that implements `type_key`."""
    return _STEP_TYPES[type_key].load()


def get_type_keys(step: Any) -> list[str]:
    """Return the type keys that are set in `step`, which is a `Step` or a raw mapping."""
    if isinstance(step, Step):
        return [key for key in _STEP_TYPES if getattr(step, key) is not None]
    if isinstance(step, dict):
        return [key for key in step if key in _STEP_TYPES]
    return []
