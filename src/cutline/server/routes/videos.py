"""Routes that stream a video of the collection to the page's player."""

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

from cutline.server.auth import sign_path
from cutline.server.dependencies import CollectionDep
from cutline.server.services.catalog import NotFoundError

router = APIRouter()


@router.get("/videos/{id}/url")
def get_video_url(request: Request, id: str) -> str:
    """A <video> cannot send the token, so it gets a URL that grants access to this video alone."""
    return sign_path(f"/app/videos/{id}", request.app.state.token)


@router.get("/videos/{id}")
def stream_video(collection: CollectionDep, id: str) -> FileResponse:
    """Range requests let the player seek without downloading the file."""
    image = collection.catalog.get_image(collection.catalog[id])
    if not (image.is_video and (path := image.path) and path.is_file()):
        raise NotFoundError("There is no such video in this collection.")
    return FileResponse(path, media_type="video/webm" if path.suffix.lower() in (".webm", ".mkv") else "video/mp4")
