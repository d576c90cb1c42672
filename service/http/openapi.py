"""The OpenAPI document. Routes read their own bodies, so FastAPI is told of them here."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from ...kernels.operations import OPERATIONS
from ...selector.choosing.choice import Choice
from ..jobs.tensors import DTYPES
from . import messages

Schema = dict[str, Any]

_BODIES = (messages.SelectRequest, messages.BatchRequest, messages.Tensors)
_REFERENCE = "#/components/schemas/{name}"


def _named(name: str) -> Schema:
    return {"$ref": _REFERENCE.format(name=name)}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


def _typed(*names: str) -> Schema:
    return {"type": names[0] if len(names) == 1 else list(names)}


def _components() -> Schema:
    structs = [*_BODIES, *map(messages.run_request, OPERATIONS), Choice]
    _, schemas = msgspec.json.schema_components(structs, ref_template=_REFERENCE)
    text, time = _typed("string"), _typed("number", "null")
    schemas["Problem"] = {"oneOf": [operation.schema() for operation in OPERATIONS.values()]}
    schemas["SelectRequest"]["properties"]["problem"] = _named("Problem")
    schemas["BatchRequest"]["properties"]["problems"] = _array(_named("Problem"))
    schemas["Input"]["properties"] |= {"data": _typed("array"), "datatype": {"enum": list(DTYPES)}}
    schemas["Alternative"] = _object(kernel=text, predicted_ms=time, source=text)
    schemas["Choices"] = _object(choices=_array(_named("Choice")))
    told = _object(kernel=text, source=text, device=text)
    outputs = _array(_named("Input"))
    schemas["Inferred"] = _object(
        model_name=text, model_version=text, id=text, parameters=told, outputs=outputs
    )
    schemas["Error"] = _object(error=text, field=_typed("string", "null"), type=text)
    return schemas


def takes(body: type | str, gives: str | None = None, example: object = None) -> dict[str, Any]:
    """A route's `openapi_extra`. `body` is a message or a media type; `gives` names a schema."""
    content: Schema = {body: {"schema": {"type": "string", "format": "binary"}}}  # type: ignore[dict-item]
    if not isinstance(body, str):
        examples = {"example": example} if example else {}
        content = {"application/json": {"schema": _named(body.__name__), **examples}}
    answer = {"200": {"content": {"application/json": {"schema": _named(gives)}}}} if gives else {}
    return {"requestBody": {"required": True, "content": content}, "responses": answer}


def document(app: FastAPI) -> Schema:
    whole = get_openapi(title=app.title, version=app.version, routes=app.routes)
    error = {"application/json": {"schema": _named("Error")}}
    for methods in whole["paths"].values():
        for operation in methods.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "A refusal", "content": error}
    keys = {"bearer": {"type": "http", "scheme": "bearer"}}
    whole["components"] = {"schemas": _components(), "securitySchemes": keys}
    return whole | {"security": [{}, {"bearer": []}]}
