"""The public API: caption, search, score and explain. No endpoint accepts a file path or an import path."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

import cutline
from cutline.errors import CutlineError
from cutline.media.images import BytesImage
from cutline.outputs.result import Caption
from cutline.progress import TaskStatus, capture_progress
from cutline.server.admission import wait_for_result
from cutline.server.dependencies import AppStateDep, CollectionDep, UploadDep, run_in_executor
from cutline.server.schemas import (
    AsciiJSONResponse,
    CaptionOptions,
    CaptionRequestOptions,
    CaptionResponse,
    ExplainOptions,
    ScoreRequest,
    SearchHit,
    SearchOptions,
    SearchResponse,
)
from cutline.server.services.explaining import explain_image
from cutline.server.services.fields import has_annotators
from cutline.server.services.search import SearchResult
from cutline.server.services.state import AppState, CollectionServices

router = APIRouter(
    prefix="/api",
    responses={
        400: {"description": "The request or its image is invalid; `detail` gives the reason"},
        401: {"description": "The header `Authorization: Bearer TOKEN` is missing or wrong"},
        413: {"description": "The body is too large"},
        429: {"description": "Too many requests are pending"},
        503: {"description": "Too many request bytes are pending, or a model or the index is not available"},
    },
)
_BINARY_CONTENT = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
_IMAGE_BODY: dict[str, Any] = {"openapi_extra": {"requestBody": {"description": "An image file", **_BINARY_CONTENT}}}


@router.post("/caption", name="caption", **_IMAGE_BODY)
async def caption_image(
    request: Request, app_state: AppStateDep, upload: UploadDep, options: Annotated[CaptionRequestOptions, Query()]
) -> CaptionResponse:
    """Caption the image in the request body. Concurrent requests are batched."""
    return await run_caption(request, app_state, upload, options)


async def run_caption(
    request: Request,
    app_state: AppState,
    upload: bytes,
    options: CaptionRequestOptions,
    render_prompt: Callable[[Mapping[str, str]], str | None] | None = None,
) -> CaptionResponse:
    """`render_prompt` maps the image's annotations to its prompt. Without it, `options.prompt` is used literally."""
    generation = replace(
        app_state.models.options, **options.model_dump(include=set(CaptionOptions.model_fields), exclude_none=True)
    )
    overrides = options.model_dump(exclude=set(CaptionOptions.model_fields), exclude_none=True)
    field_row = Caption("", "", 0.0, "")
    if has_annotators(annotation := replace(app_state.fields.options, **overrides)):
        field_row = await run_in_executor(
            request, "models", lambda: app_state.fields.annotate_upload(upload, annotation, generation.language)
        )
    annotations = field_row.format_annotations()
    if render_prompt:
        prompt = await run_in_executor(request, "images", lambda: render_prompt(annotations))
        generation = replace(generation, prompt=prompt)
    result = await wait_for_result(request, app_state.batcher.submit(upload, generation, annotations))
    return CaptionResponse(**replace(result, annotations=field_row.annotations).to_json(CaptionResponse.model_fields))


@router.get("/search", name="search")
@router.post("/search", name="search_by_picture", **_IMAGE_BODY)
async def search_images(
    request: Request, collection: CollectionDep, upload: UploadDep, options: Annotated[SearchOptions, Query()]
) -> SearchResponse:
    """Search the collection. With POST, the request body is a query image."""
    result = await run_search(request, collection, upload, options)
    hits = [
        SearchHit(
            id=entry.id,
            image=entry.name,
            score=round(score, 4),
            matches=result.ranking.matches.get(entry.id, ()),
            timestamp=result.ranking.timestamps.get(entry.id),
        )
        for entry, score in result.hits
        if options.nearest or result.ranking.is_match(entry.id)
    ]
    return SearchResponse(hits=hits, match=result.match, searched=result.indexed_count)


@router.post("/score", name="score")
async def score_captions(request: Request, body: ScoreRequest) -> dict[str, Any]:
    """Score captions against references. The response is the output of `cutline score --json`."""

    def compute_scores() -> dict[str, Any]:
        with capture_progress(TaskStatus()):
            return cutline.score(
                body.candidates, body.references, against=body.against, metrics=body.metrics, objects=body.objects
            ).to_json()

    return await run_in_executor(request, "score", compute_scores)


@router.post("/explain", name="explain", **_IMAGE_BODY)
async def explain_text(
    request: Request, app_state: AppStateDep, upload: UploadDep, options: Annotated[ExplainOptions, Query()]
) -> AsciiJSONResponse:
    """Compute an attribution map for each word. The response is the .json output of `cutline explain`."""
    if bool(upload) == bool(options.picture):
        raise CutlineError("Send either an image as the request body or an image id as `picture`.")
    image = (
        BytesImage(upload)
        if upload
        else app_state.collection.catalog.get_image(app_state.collection.catalog[options.picture or ""])
    )
    arguments = options.text, options.model, options.viewer
    return AsciiJSONResponse(
        await run_in_executor(request, "models", lambda: explain_image(app_state, image, *arguments))
    )


async def run_search(
    request: Request, collection: CollectionServices, upload: bytes, options: SearchOptions
) -> SearchResult:
    query_images = [
        *(collection.catalog.get_image(collection.catalog[id]) for id in options.like),
        *([BytesImage(upload)] if upload else []),
    ]
    arguments = options.q, query_images, options.more, options.not_, options.top
    return await run_in_executor(request, "search", lambda: collection.search.search(*arguments))
