"""Renders an explanation as a figure, with one panel per word in which the word's region is highlighted."""

import unicodedata
from contextlib import suppress
from functools import cache
from math import ceil, sqrt

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, features
from PIL.ImageFont import FreeTypeFont

from cutline.explaining.explanation import Explanation
from cutline.explaining.maps import build_resampling_matrix
from cutline.progress import escape_control_characters, log_info
from cutline.runtime.session import Array

# Pillow searches the system's font directories for these. They are ordered Linux, Windows, macOS.
_FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("segoeui.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttf", "Nirmala.ttc", "LeelawUI.ttf"),
    "Arial Unicode.ttf",
)
# Scripts that need no text shaping, which Pillow performs only if the FriBiDi library is installed.
_SIMPLE_SCRIPTS = {"LATIN", "GREEK", "CYRILLIC", "ARMENIAN", "GEORGIAN", "ETHIOPIC", "CJK", "HANGUL"}
_SIMPLE_SCRIPTS |= {"HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH"}
_NONCHARACTER = "\uffff"


def find_font(word: str, size: int) -> FreeTypeFont | None:
    """Return an installed font that renders `word` correctly, or None if glyphs or text shaping are unavailable."""
    scripts = sorted({unicodedata.name(letter, "?").split()[0] for letter in word if letter.isalpha()})
    if not (_SIMPLE_SCRIPTS.issuperset(scripts) or features.check("raqm")):
        return None
    fonts = (
        _load_font(file, size)
        for file in (*_FONT_FILES, *(f"NotoSans{name.title()}-Regular.ttf" for name in scripts), None)
    )
    return next((font for font in fonts if font and all(_has_glyph(font, character) for character in word)), None)


@cache
def _load_font(file: str | None, size: int) -> FreeTypeFont | None:
    """Load the font `file`, or Pillow's default font if `file` is None."""
    with suppress(OSError):
        font = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
        return font if isinstance(font, FreeTypeFont) else None
    return None


def _has_glyph(font: FreeTypeFont, character: str) -> bool:
    # Shaping draws a lone combining mark on a dotted circle, which would hide that the mark's glyph is missing.
    basic_font = _get_basic_layout_font(font)
    return bytes(basic_font.getmask(character)) != bytes(basic_font.getmask(_NONCHARACTER))


@cache
def _get_basic_layout_font(font: FreeTypeFont) -> FreeTypeFont:
    return font.font_variant(layout_engine=ImageFont.Layout.BASIC) if isinstance(font.path, str) else font


# view.js highlights regions with the same four values.
_DIM_COLOR, _DIM_OPACITY, _OUTLINE_COLOR, _OUTLINE_THRESHOLD = (12, 14, 24), 0.76, (255, 196, 61), 0.5
_GAP, _LABEL_HEIGHT, _FONT_SIZE = 16, 36, 20
_MAX_LARGE_PANELS = 48
_LABEL_COLOR, _UNKNOWN_LABEL_COLOR = (24, 24, 27), (100, 100, 108)


def highlight_region(image: Image.Image, heatmap: Array, smooth: bool) -> Image.Image:
    """Return `image`, dimmed where `heatmap` is weak and outlined where it exceeds half its peak."""
    intensity = (
        build_resampling_matrix(len(heatmap), image.height, smooth)
        @ heatmap
        @ build_resampling_matrix(len(heatmap), image.width, smooth).T
    )
    intensity /= max(intensity.max(), 1e-30)
    dim_mask = Image.fromarray((255 * _DIM_OPACITY * (1 - intensity) ** 2).astype(np.uint8))
    region_mask = Image.fromarray((intensity >= _OUTLINE_THRESHOLD).astype(np.uint8) * 255)
    outline_mask = Image.fromarray(
        np.asarray(region_mask.filter(ImageFilter.MaxFilter(3))) - region_mask.filter(ImageFilter.MinFilter(3))
    )
    result = image.copy()
    result.paste(_DIM_COLOR, mask=dim_mask)
    result.paste(_OUTLINE_COLOR, mask=outline_mask.filter(ImageFilter.SMOOTH) if smooth else outline_mask)
    return result


def render_figure(explanation: Explanation) -> Image.Image:
    """The first panel shows the unmodified image."""
    words, image = explanation.words, explanation.display_image
    scale = (320 if len(words) < _MAX_LARGE_PANELS else 160) / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    panel_width, panel_height = max(image.width, 160) + _GAP, image.height + _LABEL_HEIGHT + _GAP
    row_count = ceil(sqrt((len(words) + 1) * panel_width / panel_height / 1.6))  # 1.6 is a screen's aspect ratio.
    column_count = ceil((len(words) + 1) / row_count)
    canvas = Image.new(
        "RGB", (column_count * panel_width + _GAP, ceil((len(words) + 1) / column_count) * panel_height + _GAP), "white"
    )
    canvas.paste(image, (_GAP, _GAP + _LABEL_HEIGHT))
    draw, unrendered_words = ImageDraw.Draw(canvas), []
    for number, word in enumerate(words, 1):
        left, top = _GAP + number % column_count * panel_width, _GAP + number // column_count * panel_height
        canvas.paste(highlight_region(image, explanation.map(word), explanation.smooth), (left, top + _LABEL_HEIGHT))
        label = unicodedata.normalize("NFC", word.text)[:100] + " (unknown)" * (not word.known)
        if not (font := find_font(label, _FONT_SIZE)):
            unrendered_words.append(f"word {number} is {escape_control_characters(word.text)}")
            font = find_font(label := f"[word {number}]", _FONT_SIZE)
        while draw.textlength(label, font) > panel_width - _GAP:
            label = f"{label.removesuffix('...')[:-1]}..."
        draw.text(
            (left, top + _LABEL_HEIGHT - 10), label, _LABEL_COLOR if word.known else _UNKNOWN_LABEL_COLOR, font, "ls"
        )
    if unrendered_words:
        log_info(
            f"No installed font can render some words, so the figure numbers them: {', '.join(unrendered_words[:20])}. "
            "Install the Noto fonts and FriBiDi, or write a .html page."
        )
    return canvas
