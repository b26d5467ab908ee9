"""Static files. They are looked up in a fixed table, so a URL is never used as a file path."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)
# `mimetypes` is not used, because the Windows registry may map .js to text/plain.
_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_FILES = {file.name: file for file in files("cutline.server").joinpath("static").iterdir()}
_FILES |= {name: files("cutline.explaining").joinpath(name) for name in ("view.js", "view.css")}


@router.get("/static/{name}")
async def get_static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_FILES[name].read_bytes(), media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))


@router.get("/")
async def get_index_page() -> Response:
    return await get_static_file("index.html")


@router.get("/docs")
async def get_docs_page() -> Response:
    return await get_static_file("docs.html")
