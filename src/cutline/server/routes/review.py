"""Routes for the Review view: the queue, edits, undo, bulk actions and export."""

import base64
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Body, Request
from pydantic import Field

from cutline.annotations.corrections import read_history
from cutline.server.dependencies import AppStateDep, CollectionDep, run_in_executor
from cutline.server.schemas import AsciiJSONResponse, BoundedText, StrictModel, serialize_entry
from cutline.server.services import review
from cutline.server.services.catalog import ReviewState
from cutline.server.services.export import ExportFormat, export_captions, list_fill_columns

router = APIRouter()
_MAX_EDITS, _MAX_PROPOSALS, _MAX_LISTED_PROBLEMS = 500, 10_000, 50


class QueueRequest(StrictModel):
    state: ReviewState = "draft"
    filter_text: BoundedText = ""
    seen_ids: frozenset[str] = frozenset()
    count: int = Field(100, ge=1, le=500)


class ImageRevision(StrictModel):
    id: str
    revision: int = Field(ge=0, lt=2**63)


class EditRequest(ImageRevision):
    text: str | None = Field(max_length=50_000)


class FieldEditRequest(StrictModel):
    name: BoundedText
    revision: int = Field(ge=0, lt=2**63)
    text: str | None = Field(max_length=50_000)


class ReplaceRequest(StrictModel):
    find: BoundedText = Field(min_length=1)
    replacement: BoundedText
    match_case: bool = False
    whole_words: bool = True
    drafts: bool = False


class ExportRequest(StrictModel):
    format: ExportFormat
    column: BoundedText | None = None
    drafts: bool = False


@router.post("/queue")
def get_queue(collection: CollectionDep, body: QueueRequest) -> AsciiJSONResponse:
    items = review.build_queue(
        collection.catalog.get_loaded_entries(), body.state, body.filter_text, body.seen_ids, body.count
    )
    return AsciiJSONResponse([serialize_entry(entry, is_random=is_random) for entry, is_random in items])


@router.post("/images/{id}/draft")
async def draft_image(
    request: Request, app_state: AppStateDep, collection: CollectionDep, id: str
) -> AsciiJSONResponse:
    entry = collection.catalog[id]
    await run_in_executor(request, "models", lambda: app_state.drafting.update_drafts([entry]))
    return AsciiJSONResponse(serialize_entry(entry))


@router.post("/images/{id}/fields")
async def compute_fields(
    request: Request, app_state: AppStateDep, collection: CollectionDep, id: str
) -> AsciiJSONResponse:
    entry = collection.catalog[id]
    if entry.computed_fields is None:
        await run_in_executor(request, "models", lambda: app_state.fields.update_entries([entry]))
    return AsciiJSONResponse(serialize_entry(entry))


@router.post("/images/{id}/field-edits")
def correct_field(app_state: AppStateDep, _: CollectionDep, id: str, edit: FieldEditRequest) -> AsciiJSONResponse:
    return AsciiJSONResponse(serialize_entry(app_state.fields.correct_field(id, edit.name, edit.revision, edit.text)))


@router.get("/fields/values")
def list_field_values(app_state: AppStateDep) -> AsciiJSONResponse:
    return AsciiJSONResponse(app_state.fields.list_values())


@router.get("/images/{id}/history")
def get_history(collection: CollectionDep, id: str) -> AsciiJSONResponse:
    correction = collection.catalog[id].correction
    return AsciiJSONResponse([item._asdict() for item in read_history(correction.image_key)] if correction else [])


@router.post("/edits")
def apply_edits(
    collection: CollectionDep, edits: Annotated[list[EditRequest], Body(max_length=_MAX_EDITS)]
) -> AsciiJSONResponse:
    entries = collection.review.apply_edits([review.Edit(edit.id, edit.revision, edit.text) for edit in edits])
    return AsciiJSONResponse(list(map(serialize_entry, entries)))


@router.post("/undo")
def undo_edits(
    collection: CollectionDep, revisions: Annotated[list[ImageRevision], Body(max_length=_MAX_EDITS)]
) -> AsciiJSONResponse:
    entries = collection.review.undo_edits([(item.id, item.revision) for item in revisions])
    return AsciiJSONResponse(list(map(serialize_entry, entries)))


@router.post("/proposals/confident")
def get_confident_proposals(
    collection: CollectionDep, min_confidence: Annotated[float, Body(embed=True, ge=0, le=1)]
) -> AsciiJSONResponse:
    return _serialize_proposals(
        review.propose_confident_drafts(collection.catalog.get_loaded_entries(), min_confidence)
    )


@router.post("/proposals/replace")
def get_replace_proposals(collection: CollectionDep, body: ReplaceRequest) -> AsciiJSONResponse:
    return _serialize_proposals(
        review.propose_replacements(collection.catalog.get_loaded_entries(), **body.model_dump())
    )


@router.get("/export/columns")
def get_fill_columns(collection: CollectionDep) -> AsciiJSONResponse:
    columns, default_column = list_fill_columns(collection.catalog)
    return AsciiJSONResponse({"columns": columns, "default_column": default_column})


@router.post("/export")
def run_export(app_state: AppStateDep, collection: CollectionDep, body: ExportRequest) -> AsciiJSONResponse:
    with app_state.gate.prioritize():
        result = export_captions(
            collection.catalog,
            body.format,
            body.column,
            body.drafts,
            app_state.models.current.label,
            app_state.fields.fields,
        )
    if not result.file:
        app_state.start()  # Rescan, because files in the collection have changed.
    counts = {
        "written": result.written_count,
        "annotated": result.annotated_count,
        "unchanged": result.unchanged_count,
        "kept": result.kept_count,
        "failed": len(result.problems),
    }
    file = result.file and {"name": result.file[0], "base64": base64.b64encode(result.file[1]).decode()}
    problems = [app_state.redact_paths(str(problem)) for problem in result.problems[:_MAX_LISTED_PROBLEMS]]
    return AsciiJSONResponse({**counts, "problems": problems, "file": file})


def _serialize_proposals(proposals: Sequence[review.ProposedEdit]) -> AsciiJSONResponse:
    edits = [
        {"id": entry.id, "revision": entry.revision, "name": entry.name, "before": entry.text, "text": text}
        for entry, text in proposals[:_MAX_PROPOSALS]
    ]
    return AsciiJSONResponse({"total": len(proposals), "edits": edits})
