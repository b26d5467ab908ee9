"""The ASGI application: routers, middleware, and the mapping from exceptions to HTTP status codes."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

import cutline
from cutline.annotations.corrections import CorrectionConflictError
from cutline.errors import CutlineError, use_parameter_formatter
from cutline.media.images import PictureError
from cutline.runtime.endpoint import ModelServerError
from cutline.server.admission import RETRY_HEADERS, AdmissionMiddleware
from cutline.server.auth import AuthMiddleware
from cutline.server.dependencies import create_executors
from cutline.server.messages import format_request_parameter, format_validation_error
from cutline.server.routes import duplicates, files, library, public, rating, review, training, videos
from cutline.server.schemas import AsciiJSONResponse
from cutline.server.services.background import ConflictError, UnavailableError
from cutline.server.services.catalog import NotFoundError
from cutline.server.services.state import AppState

_STATUS_CODES = {
    NotFoundError: 404,
    ConflictError: 409,
    CorrectionConflictError: 409,
    ModelServerError: 502,
    UnavailableError: 503,
    ClientDisconnect: 499,
    RequestValidationError: 422,
}


def create_app(app_state: AppState, token: str) -> ASGIApp:
    app = FastAPI(
        title="Cutline",
        summary="Caption, search, score and explain.",
        version=cutline.__version__,
        docs_url=None,  # FastAPI's two pages load their scripts from the internet.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((CutlineError, PictureError, *_STATUS_CODES), _handle_error),
    )
    app.state.app_state, app.state.executors = app_state, create_executors()
    app.state.token = token
    app.include_router(public.router)
    app.include_router(duplicates.router)
    app.include_router(files.router)
    for module in (library, review, training, rating, videos):
        app.include_router(module.router, prefix="/app", include_in_schema=False)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        with use_parameter_formatter(format_request_parameter):
            await app(scope, receive, send)

    return AuthMiddleware(AdmissionMiddleware(handle_request, app_state.gate), token)


async def _handle_error(request: Request, error: Exception) -> Response:
    status_code = _STATUS_CODES.get(type(error), 400)
    if isinstance(error, RequestValidationError):
        # Omit the `input` field, in which FastAPI would echo the whole request.
        details = [
            {"loc": item["loc"], "msg": format_validation_error(item), "type": item["type"]}
            for item in error.errors()[:10]
        ]
        return AsciiJSONResponse({"detail": details}, status_code)
    detail = f"The image cannot be used: {error}." if isinstance(error, PictureError) else str(error)
    detail = request.app.state.app_state.redact_paths(detail)
    return AsciiJSONResponse({"detail": detail}, status_code, RETRY_HEADERS if status_code == 503 else None)
