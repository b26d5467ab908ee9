"""Routes for the Library view: server status, image rows, thumbnails and search."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response

from cutline.api.caption.template import CaptionTemplate
from cutline.datasets.sample import Sample
from cutline.media.images import BytesImage
from cutline.server.dependencies import AppStateDep, CollectionDep, UploadDep, run_in_executor
from cutline.server.routes.public import run_caption, run_search
from cutline.server.schemas import (
    AsciiJSONResponse,
    BoundedText,
    BuiltInPreset,
    CaptionRequestOptions,
    CaptionResponse,
    SearchOptions,
    serialize_entry,
)

router = APIRouter()


@router.get("/status")
def get_status(app_state: AppStateDep) -> AsciiJSONResponse:
    app_state.drafting.refresh_model()
    models, collection_status = app_state.models, None
    if collection := app_state.optional_collection:
        catalog = collection.catalog
        collection_status = {
            "name": catalog.path.name,
            "is_table": catalog.is_table,
            "image_count": len(catalog.entries),
            "has_texts": catalog.has_texts,
            "counts": catalog.count_states(),
            "indexed_count": collection.search.indexed_count,
            "load_count": catalog.load_count,
            "last_scan": catalog.last_scan._asdict(),
            "draft_change_count": app_state.drafting.change_count,
            "field_change_count": app_state.fields.change_count if app_state.fields.is_enabled else None,
            "edit_count": collection.review.change_count,
        }
    return AsciiJSONResponse(
        {
            "collection": collection_status,
            "tasks": app_state.serialize_tasks(),
            "paused": app_state.gate.is_paused,
            "model": models.current.id,
            "models": [{"id": reference.id, "label": reference.label} for reference in models.list_models()],
            "is_model_trained": models.current.is_trained,
            "preset": models.selection.preset,
            "prompt": models.selection.prompt,
            "presets": [{"id": name, "label": models.get_preset_label(name)} for name in models.list_presets()],
            "has_adaribert": app_state.adaribert_directory is not None,
        }
    )


@router.post("/pause")
def set_paused(app_state: AppStateDep, paused: Annotated[bool, Body(embed=True)]) -> None:
    app_state.gate.is_paused = paused


@router.post("/rescan")
def rescan_collection(app_state: AppStateDep) -> None:
    app_state.start()


@router.get("/images")
def list_images(
    collection: CollectionDep, start: Annotated[int, Query(ge=0)] = 0, count: Annotated[int, Query(ge=1, le=500)] = 200
) -> AsciiJSONResponse:
    return AsciiJSONResponse([serialize_entry(entry) for entry in collection.catalog.entries[start : start + count]])


@router.post("/images")
def get_images_by_id(collection: CollectionDep, ids: Annotated[list[str], Body(max_length=500)]) -> AsciiJSONResponse:
    """Ids that are no longer in the collection are omitted."""
    return AsciiJSONResponse([serialize_entry(collection.catalog[id]) for id in ids if id in collection.catalog])


@router.get("/images/{id}/index")
def get_image_index(collection: CollectionDep, id: str) -> int:
    """Return the image's position in `/images`, or -1 if it has been removed."""
    return next((index for index, entry in enumerate(collection.catalog.entries) if entry.id == id), -1)


@router.get("/images/{id}/jpeg")
async def get_jpeg(
    request: Request,
    app_state: AppStateDep,
    collection: CollectionDep,
    id: str,
    large: bool = False,
    timestamp: Annotated[float | None, Query(ge=0, allow_inf_nan=False)] = None,
) -> Response:
    """The page adds the image's fingerprint to the URL, so the browser may cache the response."""
    entry = collection.catalog[id]
    content = await run_in_executor(
        request, "images", lambda: app_state.thumbnails.get_jpeg(collection.catalog, entry, large, timestamp)
    )
    return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})


@router.post("/caption")
async def caption_upload(
    request: Request,
    app_state: AppStateDep,
    upload: UploadDep,
    name: BoundedText = "",
    preset: BuiltInPreset | None = None,
    prompt: BoundedText | None = None,
) -> CaptionResponse:
    """Like `/api/caption`, but fill the fields of `prompt`. An upload has no table row, so a column's is empty."""

    def render_prompt(annotations: Mapping[str, str]) -> str | None:
        app_state.fields.validate_prompt(prompt)
        sample = Sample("", name, BytesImage(upload), annotations=annotations)
        return CaptionTemplate(prompt).render_prompt(sample) or None

    options = CaptionRequestOptions.model_validate({"preset": preset})
    with app_state.gate.prioritize():
        return await run_caption(request, app_state, upload, options, render_prompt)


@router.post("/preview")
async def render_preview(request: Request, app_state: AppStateDep, upload: UploadDep) -> Response:
    """Convert an upload to JPEG, because the browser may not support its format."""
    content = await run_in_executor(
        request, "images", lambda: app_state.thumbnails.render_jpeg(BytesImage(upload), large=True)
    )
    return Response(content, media_type="image/jpeg")


@router.post("/search")
async def search_images(
    request: Request, collection: CollectionDep, upload: UploadDep, options: Annotated[SearchOptions, Query()]
) -> AsciiJSONResponse:
    hits, levels, ranking, indexed_count = await run_search(request, collection, upload, options)
    rows = [
        serialize_entry(
            entry,
            match=level,
            matches=list(map(asdict, ranking.matches.get(entry.id, ()))),
            timestamp=ranking.timestamps.get(entry.id),
        )
        for (entry, _), level in zip(hits, levels, strict=True)
    ]
    return AsciiJSONResponse({"rows": rows, "indexed_count": indexed_count})
