"""Groups of duplicate images, for the public API and for the Library view."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict

from cutline.server.dependencies import CollectionDep, run_in_executor
from cutline.server.schemas import AsciiJSONResponse, serialize_entry

router = APIRouter()


class DuplicateImage(BaseModel):
    id: str
    image: str
    width: int
    height: int
    crop: bool


class DuplicatesResponse(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    groups: list[list[DuplicateImage]]
    """Largest first. A group starts with its uncropped version that has the most pixels."""
    searched: int
    """The number of images indexed so far."""


@router.get("/api/duplicates", name="duplicates")
async def find_duplicates(request: Request, collection: CollectionDep) -> DuplicatesResponse:
    """Group the collection's copies, resized or recompressed versions, and crops."""
    groups, indexed_count = await run_in_executor(request, "duplicates", collection.search.find_duplicates)
    return DuplicatesResponse(
        groups=[
            [DuplicateImage(id=e.id, image=e.name, width=d.width, height=d.height, crop=d.is_crop) for e, d in group]
            for group in groups
        ],
        searched=indexed_count,
    )


@router.get("/app/duplicates", include_in_schema=False)
async def list_duplicate_rows(request: Request, collection: CollectionDep) -> AsciiJSONResponse:
    def build_response() -> AsciiJSONResponse:
        groups, indexed_count = collection.search.find_duplicates()
        rows = [
            serialize_entry(entry, group=number, version=duplicate.describe())
            for number, group in enumerate(groups, 1)
            for entry, duplicate in group
        ]
        return AsciiJSONResponse({"rows": rows, "indexed_count": indexed_count})

    return await run_in_executor(request, "duplicates", build_response)
