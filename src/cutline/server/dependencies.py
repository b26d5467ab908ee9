"""FastAPI dependencies, and the executors that run blocking work for the routes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Annotated, Literal, get_args

from fastapi import Depends, HTTPException, Request

from cutline.media.decoding.pool import WORKER_COUNT
from cutline.server.admission import MAX_IMAGE_BYTES, wait_for_result
from cutline.server.services.state import AppState, CollectionServices

type ExecutorName = Literal["images", "search", "duplicates", "score", "models"]


def create_executors() -> dict[ExecutorName, ThreadPoolExecutor]:
    """One executor per kind of slow work, so that no kind blocks another or delays saving an edit."""
    names: tuple[ExecutorName, ...] = get_args(ExecutorName.__value__)
    return {name: ThreadPoolExecutor(WORKER_COUNT if name == "images" else 1, name) for name in names}


async def run_in_executor[T](request: Request, executor_name: ExecutorName, function: Callable[[], T]) -> T:
    executor: ThreadPoolExecutor = request.app.state.executors[executor_name]
    function_slot = [function]
    try:
        with (await _get_app_state(request)).gate.prioritize():
            return await wait_for_result(request, executor.submit(copy_context().run, lambda: function_slot[0]()))
    finally:
        function_slot.clear()  # A cancelled task stays in the executor's queue, and must not keep the upload alive.


async def _get_app_state(request: Request) -> AppState:
    app_state: AppState = request.app.state.app_state
    return app_state


async def _get_collection(request: Request) -> CollectionServices:
    return (await _get_app_state(request)).collection


async def _read_upload(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "Send the image as the raw request body, as in `curl --data-binary @image.jpg`.")
    request.state.max_body_bytes = MAX_IMAGE_BYTES
    return await request.body()


AppStateDep = Annotated[AppState, Depends(_get_app_state)]
CollectionDep = Annotated[CollectionServices, Depends(_get_collection)]
UploadDep = Annotated[bytes, Depends(_read_upload)]
