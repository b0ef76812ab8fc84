"""The routes of `evorun serve`, as an ASGI application."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from evorun.errors import InputError
from evorun.models.series_model import SeriesModel
from evorun.models.table_model import TableModel
from evorun.serving.openapi_schema import describe_operation
from evorun.serving.request_bodies import MAX_BODY_BYTES, parse_body
from evorun.serving.series_service import SeriesService
from evorun.serving.table_service import TableService
from evorun.version import __version__

STATUS_BY_CODE = {"invalid_json": 400, "incomplete_body": 400, "body_too_large": 413}  # others: 422


def create_app(model: TableModel | SeriesModel) -> FastAPI:
    service = TableService(model) if isinstance(model, TableModel) else SeriesService(model)
    # Lists and forecasts run off the event loop, one at a time, which bounds their memory use.
    executor = ThreadPoolExecutor(1)
    # FastAPI's documentation pages would load scripts from a CDN.
    title = f"evorun: {model.target_name}"
    app = FastAPI(title=title, version=__version__, docs_url=None, redoc_url=None)

    def predict_to_json(body: Any) -> Response:
        return _create_response(service.predict_body(body))

    async def predict_records(request: Request) -> Response:
        try:
            if name := next(iter(request.query_params), None):
                message = f"/predict takes no query parameter, such as {name!r:.60}"
                raise InputError(message, (name,), code="invalid_field")
            body = parse_body(await _read_body(request))
            if isinstance(service, TableService) and service.is_single_record(body):
                return _create_response(await service.predict_record(body))
            return await asyncio.get_running_loop().run_in_executor(executor, predict_to_json, body)
        except InputError as error:
            content = {"code": error.code, "message": str(error), "field": error.key}
            return _create_response(content, STATUS_BY_CODE.get(error.code, 422))

    @app.get("/health", operation_id="health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    # A plain route, since FastAPI's parameter injection would double the overhead per request.
    app.add_route("/predict", predict_records, ["POST"], include_in_schema=False)
    app.openapi()["paths"]["/predict"] = {"post": describe_operation(service)}  # which is cached
    return app


async def _read_body(request: Request) -> bytes:
    """Return the body. Reading stops at `MAX_BODY_BYTES`, whether or not a length is declared."""
    body = bytearray()
    is_too_large = int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES
    try:
        chunks = request.stream()
        while not is_too_large and (chunk := await anext(chunks, None)) is not None:
            body += chunk
            is_too_large = len(body) > MAX_BODY_BYTES
    except ClientDisconnect:
        raise InputError("the client disconnected", code="incomplete_body") from None
    if is_too_large:
        message = (
            f"the body exceeds {MAX_BODY_BYTES:,} bytes. Split the records into several requests"
        )
        raise InputError(message, code="body_too_large")
    return bytes(body)


def _create_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")
