"""Admission control: limits on pending requests and body sizes, and cancellation when a client disconnects."""

import asyncio
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cutline.server.services.background import PriorityGate

MAX_IMAGE_BYTES = 64 * 2**20
MAX_JSON_BYTES = 8 * 2**20
MAX_PENDING_BYTES = 256 * 2**20
MAX_PENDING_REQUESTS = 64
"""Counts only requests to the public API."""
READ_TIMEOUT_SECONDS = 30.0
_EXEMPT_BODY_BYTES = 16 * 2**10  # Small requests, such as edits, are admitted even under overload.
_JSON_MEMORY_FACTOR = 10  # The approximate ratio of parsed to serialized size.
RETRY_HEADERS = {"Retry-After": "1"}


class AdmissionMiddleware:
    """Counts a body's bytes until the response is sent, and rejects it as soon as it exceeds a limit.

    The limit per body is `request.state.max_body_bytes`, which a route may raise before it reads the body.
    Starlette's `max_body_size` is not used, because its error is plain text and does not state the limit.
    """

    def __init__(self, app: ASGIApp, gate: PriorityGate) -> None:
        self._app, self._gate, self._pending_count, self._pending_bytes = app, gate, 0, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_public, request_bytes, is_complete = scope["path"].startswith("/api/"), 0, False
        if is_public and self._pending_count >= MAX_PENDING_REQUESTS:
            response = JSONResponse(
                {"detail": f"{MAX_PENDING_REQUESTS} requests are already pending."}, 429, RETRY_HEADERS
            )
            return await response(scope, receive, send)
        request = Request(scope)
        request.state.max_body_bytes = MAX_JSON_BYTES
        memory_factor = _JSON_MEMORY_FACTOR if "json" in request.headers.get("content-type", "").lower() else 1

        def check_size(byte_count: int) -> None:
            if byte_count > (limit := request.state.max_body_bytes):
                raise HTTPException(413, f"The request body is over the limit of {limit // 2**20} MiB.")

        async def receive_counted() -> Message:
            nonlocal request_bytes, is_complete
            check_size(int(request.headers.get("content-length", 0)))
            try:
                message = await asyncio.wait_for(receive(), None if is_complete else READ_TIMEOUT_SECONDS)
            except TimeoutError:
                raise HTTPException(408, "Timed out while reading the request body.") from None
            chunk_bytes, is_complete = memory_factor * len(message.get("body", b"")), not message.get("more_body")
            request_bytes, self._pending_bytes = request_bytes + chunk_bytes, self._pending_bytes + chunk_bytes
            check_size(request_bytes // memory_factor)
            if chunk_bytes and self._pending_bytes > MAX_PENDING_BYTES and request_bytes > _EXEMPT_BODY_BYTES:
                raise HTTPException(503, "Too many request bytes are already pending.", RETRY_HEADERS)
            return message

        self._pending_count += is_public
        try:
            with self._gate.prioritize() if is_public else nullcontext():
                await self._app(scope, receive_counted, send)
        finally:
            self._pending_count, self._pending_bytes = (
                self._pending_count - is_public,
                self._pending_bytes - request_bytes,
            )


async def wait_for_result[T](request: Request, future: Future[T]) -> T:
    """Await `future`, and cancel it if the client disconnects first. The request body must already have been read."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    result, disconnect = asyncio.wrap_future(future), asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait(list[asyncio.Future[Any]]([result, disconnect]), return_when=asyncio.FIRST_COMPLETED)
        if result.done():
            return result.result()
        raise ClientDisconnect
    finally:
        disconnect.cancel()
        result.cancel()
