"""JSON Schema for package and project files, for editors."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from packtrain.contracts import TaskType
from packtrain.model import (
    ConnectionDefinition,
    Package,
    Parameter,
    Project,
    Settings,
    Task,
    Variable,
)
from packtrain.model.base.definition import Definition
from packtrain.model.base.field_types import EXPR_SCHEMA
from packtrain.model.package import BUILT_IN_TASK_TYPES


class _SourceSchemaGenerator(GenerateJsonSchema):
    """Describes what users write: short forms and expressions, and no internal field."""

    ignored_warning_kinds = frozenset({"non-serializable-default", "skipped-choice"})  # type: ignore[assignment]

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        result = super().model_schema(schema)
        model = schema["cls"]
        if not issubclass(model, Settings):
            return result
        if model is ConnectionDefinition:
            return {"type": ["string", "object"]}
        fields = result.get("properties", {})
        internal_keys = set()
        if issubclass(model, Definition):
            internal_keys = fields.keys() - model.get_public_keys()
        else:
            fields = {key: _allow_expression(value) for key, value in fields.items()}
        if model.whole_form:
            return dict(fields[model.whole_form])
        optional_keys = set(internal_keys)
        if model in (Package, Project):
            optional_keys.add("name")  # it defaults to the name of the file or directory
        result["properties"] = {key: fields[key] for key in fields if key not in internal_keys}
        result["required"] = [key for key in result.get("required", ()) if key not in optional_keys]
        if model in (Parameter, Variable):
            has_any_key = [{"required": [key]} for key in model.get_public_keys()]
            return {"if": {"type": "object", "anyOf": has_any_key}, "then": result}
        if model.short_form in (None, "action", "tasks") or model is Package:
            return result
        short_form = {"allOf": [fields[model.short_form], {"not": {"type": "object"}}]}
        return {"anyOf": [result, short_form]}


def _allow_expression(schema: Any) -> Any:
    """Return a copy of `schema` that also accepts `{expr: ...}`, at every level."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for key in schema.keys() & {"items", "additionalProperties"}:
        schema[key] = _allow_expression(schema[key])
    if "anyOf" in schema:
        schema["anyOf"] = list(map(_allow_expression, schema["anyOf"]))
    return {"anyOf": [schema, EXPR_SCHEMA]}


def build_json_schema(
    root: type[Definition], task_types: Mapping[str, type[TaskType]]
) -> dict[str, Any]:
    """Return the schema of a file of `root`. A package's schema includes `task_types`."""
    task_classes: dict[str, type[Settings]] = {}
    if root is Package:
        task_classes = {**BUILT_IN_TASK_TYPES, **task_types}
    models = [root, *task_classes.values()]
    references, document = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_SourceSchemaGenerator
    )
    if task_classes:
        task_schema = document["$defs"][Task.__name__]
        for kind, model in task_classes.items():
            reference = references[model, "validation"]
            if kind not in BUILT_IN_TASK_TYPES:
                reference = _allow_expression(reference)
            task_schema["properties"][kind] = reference
        task_schema["oneOf"] = [{"required": [kind]} for kind in task_classes]
    dialect = _SourceSchemaGenerator.schema_dialect
    return {"$schema": dialect, **references[root, "validation"], **document}
