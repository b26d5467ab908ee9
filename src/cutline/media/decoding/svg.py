"""Renders SVG with resvg, which runs no script and opens no connection, after removing references to other files."""

import io
import re
import tempfile
from pathlib import Path
from typing import Any

from lxml import etree
from PIL import Image, ImageFile, ImageFont

_RENDER_SIDE = 1024
_INTERNAL_REFERENCE = re.compile(r"\s*(#[^/\\]*$|data:image/(png|jpe?g|gif|webp);base64,)")


class SvgFile(ImageFile.ImageFile):
    """Opening only parses the XML. `size` is an upper bound until `load`, which runs in a decoder process."""

    format = "SVG"

    def _open(self) -> None:
        file: Any = self.fp
        # Illustrator declares its namespaces as internal entities. External entities are never loaded.
        parser = etree.XMLParser(resolve_entities="internal", no_network=True, remove_pis=True)  # type: ignore[arg-type]
        self._root: Any = etree.fromstring(file.read().lstrip(), parser)  # Raises a subclass of SyntaxError.
        if etree.QName(self._root).localname != "svg":
            raise SyntaxError("the root element is not svg")
        self._size, self._mode = (_RENDER_SIDE, _RENDER_SIDE), "RGBA"

    def load(self) -> Any:
        if (root := self._root) is not None:
            self._root, image = None, _render_svg(root).convert("RGBA")
            self._size, self.im = image.size, image.im
        return Image.Image.load(self)


def _render_svg(root: Any) -> Image.Image:
    import resvg_py

    for element in root.iter(etree.Element):
        for name, value in element.items():
            if name.rpartition("}")[2] == "href" and not _INTERNAL_REFERENCE.match(value):
                del element.attrib[name]
    # resvg omits text whose font is not installed, so every generic family is the font that Pillow includes.
    font: Any = ImageFont.load_default()
    generic_families = ("font", "serif", "sans_serif", "monospace", "cursive", "fantasy")
    options: dict[str, Any] = {f"{name}_family": font.getname()[0] for name in generic_families}
    with tempfile.TemporaryDirectory(prefix="cutline") as directory:
        (font_path := Path(directory, "fallback.ttf")).write_bytes(font.font_bytes)
        content = resvg_py.svg_to_bytes(
            etree.tostring(root, encoding="unicode"),
            width=_RENDER_SIDE,
            height=_RENDER_SIDE,
            dpi=96,
            resources_dir=directory,
            font_files=[str(font_path)],
            **options,
        )
    return Image.open(io.BytesIO(content), formats=["PNG"])
