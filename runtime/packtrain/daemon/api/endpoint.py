"""`Endpoint`: one declaration for a route's validation, its response and its OpenAPI operation."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from pydantic import Field, TypeAdapter
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from packtrain.engine.scope.evaluation import build_settings
from packtrain.events import to_json_value
from packtrain.model import Settings

MAX_BODY_BYTES = 1 << 20
NO_CACHE_HEADERS = frozendict({"Cache-Control": "no-store"})

_PATH_PARAMETER = re.compile(r"{(\w+)}")


class EmptyRequest(Settings):
    """A request that has no query parameters or body fields."""


class PageQuery(Settings):
    """A query for at most `limit` items."""

    limit: int = Field(50, ge=1, le=1000)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A route of the API.

    `handler` is called with an instance of `request_model`, followed by the path parameters and
    the `headers`. It returns a `Response`, or a value that is sent as JSON with `status_code`. Its
    docstring is the summary of the OpenAPI operation.
    """

    method: str
    path: str
    operation_id: str
    """Part of the public API, since generated clients name their methods after it."""
    handler: Callable[..., Awaitable[Any]]
    request_model: type[Settings] = EmptyRequest
    """The model of the query of a GET, or of the body of a POST."""
    response_type: Any = Any
    status_code: int = 200
    headers: Mapping[str, str] = frozendict()
    """The optional request headers, by the keyword under which `handler` receives each."""

    async def handle_request(self, request: Request) -> Response:
        """Validate `request`, call the handler, and serialize its result."""
        if self.method == "POST":
            raw_values = await _read_json_body(request)
        else:
            raw_values = dict(request.query_params)
        values = build_settings(self.request_model, raw_values)
        headers = {keyword: request.headers.get(name) for keyword, name in self.headers.items()}
        result = await self.handler(values, *request.path_params.values(), **headers)
        if isinstance(result, Response):
            return result
        return create_json_response(to_json_value(unpack_dataclasses(result)), self.status_code)

    def describe_operation(self, component_schemas: dict[str, Any]) -> dict[str, Any]:
        """Return the OpenAPI operation, and add its referenced schemas to `component_schemas`."""
        response_schema = TypeAdapter(self.response_type).json_schema(
            ref_template="#/components/schemas/{model}"
        )
        component_schemas.update(response_schema.pop("$defs", {}))
        success_response: dict[str, Any] = {"description": "Success"}
        if response_schema:
            success_response |= _describe_json_content(response_schema)

        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PATH_PARAMETER.findall(self.path)
        ]
        parameters.extend(
            {"name": name, "in": "header", "required": False, "schema": {"type": "string"}}
            for name in self.headers.values()
        )
        operation: dict[str, Any] = {
            "operationId": self.operation_id,
            "summary": self.handler.__doc__,
            "parameters": parameters,
            "responses": {
                str(self.status_code): success_response,
                "4XX": {"description": "Rejected; the field 'error' contains the reason"},
            },
        }
        request_schema = self.request_model.model_json_schema()
        if self.method == "POST":
            operation["requestBody"] = _describe_json_content(request_schema)
        else:
            parameters.extend(
                {"name": name, "in": "query", "required": "default" not in schema, "schema": schema}
                for name, schema in request_schema["properties"].items()
            )
        return operation


def create_json_response(content: Any, status_code: int = 200) -> Response:
    """Return `content` as compact JSON. It is ASCII, so lone surrogates can be sent too."""
    body = json.dumps(content, separators=(",", ":"))
    return Response(body, status_code, NO_CACHE_HEADERS, "application/json")


def unpack_dataclasses(value: Any) -> Any:
    """Convert the dataclasses in `value` to dictionaries.

    `dataclasses.asdict` would also copy each field, which takes most of the time of a listing.
    """
    if is_dataclass(value):
        return {
            field.name: unpack_dataclasses(getattr(value, field.name)) for field in fields(value)
        }
    if isinstance(value, list):
        return [unpack_dataclasses(item) for item in value]
    return value


def _describe_json_content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


async def _read_json_body(request: Request) -> Any:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request body exceeds {MAX_BODY_BYTES >> 20} MB")
    try:
        return json.loads(body or "{}")
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the request body is not JSON: {error}") from None
