"""The OpenAPI description of `POST /predict`, built from a model's columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evorun.data.schema.column_formats import ColumnFormat
from evorun.models.base_model import Model
from evorun.serving.request_bodies import MAX_BODY_BYTES
from evorun.serving.series_service import ForecastRequest, SeriesService
from evorun.serving.table_service import TableService

type JsonSchema = dict[str, Any]

MAX_EXAMPLE_LEVELS = 20  # the most frequent
NUMBER = {"type": ["number", "null"]}
ERROR = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "message": {"type": "string"},
        "field": {"type": "array", "items": {"type": ["string", "integer"]}},
    },
    "required": ["code", "message", "field"],
}


def describe_operation(service: TableService | SeriesService) -> JsonSchema:
    """Return the Operation Object."""
    model = service.model
    if isinstance(service, TableService):
        levels = {column.name: column.parts for column in service.model.schema.columns}
        record = _describe_record(service.formats, service.formats, levels)
        request = {"oneOf": [record | {"required": list(service.formats)}]}
        request["oneOf"].append(_describe_list(request["oneOf"][0]))
    else:
        records = _describe_list(_describe_record(service.field_names, service.model.formats, {}))
        arguments = ForecastRequest.model_json_schema()
        arguments["properties"] |= {"history": records, "future": records}
        request = {"oneOf": [arguments, records]}
    properties = {
        "predictions": _describe_list(_describe_prediction(model)),
        "notices": _describe_list({"type": "string"}),
    }
    responses = {
        "200": ("A prediction per record or step", {"type": "object", "properties": properties}),
        "400": ("The body is not JSON", ERROR),
        "413": (f"The body exceeds {MAX_BODY_BYTES:,} bytes", ERROR),
        "422": ("A field is absent or invalid", ERROR),
    }
    return {
        "operationId": "predict",
        "requestBody": {"required": True, **_describe_content(request)},
        "responses": {
            status: {"description": description, **_describe_content(schema)}
            for status, (description, schema) in responses.items()
        },
    }


def _describe_content(schema: JsonSchema) -> JsonSchema:
    return {"content": {"application/json": {"schema": schema}}}


def _describe_list(items: JsonSchema) -> JsonSchema:
    return {"type": "array", "items": items}


def _describe_record(
    names: Iterable[str], formats: Mapping[str, ColumnFormat], levels: Mapping[str, Sequence[str]]
) -> JsonSchema:
    properties = {name: _describe_field(formats.get(name), levels.get(name, ())) for name in names}
    return {"type": "object", "properties": properties}


def _describe_field(column_format: ColumnFormat | None, levels: Sequence[str]) -> JsonSchema:
    match column_format:
        case ColumnFormat("number", unit=unit):
            return NUMBER | ({"description": f"In {unit}"} if unit else {})
        case ColumnFormat("date"):
            return {"type": ["string", "null"], "description": "An ISO 8601 date or time"}
        case ColumnFormat("text"):
            return {"type": ["string", "null"]}
    examples = {"examples": levels[:MAX_EXAMPLE_LEVELS]} if levels else {}
    return {"type": ["string", "number", "boolean", "null"], **examples}


def _describe_prediction(model: Model) -> JsonSchema:
    properties: JsonSchema = {"prediction": NUMBER, "lower": NUMBER, "upper": NUMBER}
    if model.labels:
        probabilities = {"type": "object", "properties": dict.fromkeys(model.labels, NUMBER)}
        properties = {
            "prediction": {"enum": model.classes_.tolist()},
            "probabilities": probabilities,
        }
    if model.needs_history:
        properties = {
            "time": {"type": ["string", "number"]},
            "series": {"type": "string"},
        } | properties
    return {"type": "object", "properties": properties}
