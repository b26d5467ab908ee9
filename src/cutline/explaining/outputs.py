"""Writes an explanation as a PNG figure, JSON or a self-contained HTML page."""

import base64
import hashlib
import io
from importlib.resources import files
from pathlib import Path

from PIL.Image import Image

from cutline.explaining.explanation import Explanation
from cutline.explaining.figure import render_figure
from cutline.outputs.resume import encode_json_line, translate_os_errors
from cutline.storage.atomic import write_atomically

SUFFIXES = (".html", ".png", ".json")
_BOOTSTRAP_SCRIPT = """
cutlineExplanation(
  document.querySelector("main"),
  JSON.parse(document.getElementById("explanation").textContent),
  JSON.parse(document.getElementById("image-url").textContent),
);
"""


def write_explanation(explanation: Explanation, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".html":
        content = _render_page(explanation).encode(errors="replace")
    else:
        content = (
            _encode_image(render_figure(explanation), "PNG")
            if suffix == ".png"
            else encode_json_line(explanation.to_json())
        )
    with translate_os_errors(path), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def picture_url(explanation: Explanation) -> str:
    """Return the upright image, without its metadata, as a `data:` URL."""
    jpeg = _encode_image(explanation.display_image, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _render_page(explanation: Explanation) -> str:
    from jinja2 import Environment, StrictUndefined

    resources = files("cutline.explaining")
    template, script, style = (
        resources.joinpath(name).read_text("utf-8") for name in ("page.html", "view.js", "view.css")
    )
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
    return page.render(
        explanation=explanation.to_json(viewer=True),
        image_url=picture_url(explanation),
        style=style,
        script=script + _BOOTSTRAP_SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256((script + _BOOTSTRAP_SCRIPT).encode()).digest()).decode(),
    )


def _encode_image(image: Image, image_format: str, **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()
