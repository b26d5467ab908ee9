"""Routes for blind rating. A caption is sent with neither its model's name nor its image's id."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field, StringConstraints

from cutline.server.dependencies import AppStateDep, CollectionDep, run_in_executor
from cutline.server.schemas import AsciiJSONResponse, StrictModel
from cutline.server.services.rating import format_ratings_csv, summarize_ratings

router = APIRouter(prefix="/ratings")


class RatingItemsRequest(StrictModel):
    rater: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
    systems: list[str] = Field(min_length=1, max_length=16)


class ScoresRequest(StrictModel):
    scores: dict[str, int]
    base_scores: dict[str, int] | None = None


@router.post("/items")
async def get_batch(request: Request, collection: CollectionDep, body: RatingItemsRequest) -> AsciiJSONResponse:
    batch = await run_in_executor(request, "models", lambda: collection.ratings.build_batch(body.rater, body.systems))
    return AsciiJSONResponse(asdict(batch))


@router.get("/items/{token}/jpeg")
async def get_item_jpeg(request: Request, app_state: AppStateDep, collection: CollectionDep, token: str) -> Response:
    entry = collection.ratings[token].entry
    content = await run_in_executor(
        request, "images", lambda: app_state.thumbnails.get_jpeg(collection.catalog, entry, large=True)
    )
    return Response(content, media_type="image/jpeg")


@router.post("/items/{token}")
def save_scores(collection: CollectionDep, token: str, body: ScoresRequest) -> None:
    collection.ratings.save_scores(token, body.scores, body.base_scores)


@router.get("/results")
def get_summary(collection: CollectionDep) -> AsciiJSONResponse:
    return AsciiJSONResponse(asdict(summarize_ratings(collection.ratings.list_ratings())))


@router.get("/ratings.csv")
def export_ratings(collection: CollectionDep) -> Response:
    return Response(
        format_ratings_csv(collection.ratings.list_ratings()),
        media_type="text/csv",
        headers={"Content-Disposition": "attachment"},
    )
