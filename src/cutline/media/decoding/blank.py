"""Images of a single color, for which caption models invent content."""

import colorsys
from bisect import bisect

import numpy as np
from numpy.typing import NDArray

type Color = tuple[int, int, int]

_TOLERANCE = 4  # Of 255. Covers dithering, compression artifacts and downscaled sensor noise.
_HUE_LIMITS = (15, 45, 70, 165, 195, 255, 295, 345)  # Degrees
_HUE_NAMES = ("red", "orange", "yellow", "green", "turquoise", "blue", "purple", "pink", "red")


def detect_solid_color(pixels: NDArray[np.uint8]) -> Color | None:
    """Return the color of `pixels`, shaped (height, width, 3), if they all have the same one."""
    for subset in (pixels[::16, ::16], pixels):  # The sparse subset rules out nearly every image.
        if np.ptp(subset, axis=(0, 1)).max() > _TOLERANCE:
            return None
    red, green, blue = map(round, pixels.mean(axis=(0, 1)).tolist())
    return red, green, blue


def describe_solid_color(color: Color) -> str:
    """Return the caption of an image that has only this color."""
    return f"A blank {_get_color_name(color)} image."


def _get_color_name(color: Color) -> str:
    hue, saturation, value = colorsys.rgb_to_hsv(*(channel / 255 for channel in color))
    if value < 0.13:
        return "black"
    if saturation < 0.08:
        return "white" if value > 0.92 else "gray"
    name = _HUE_NAMES[bisect(_HUE_LIMITS, hue * 360)]
    if name in ("orange", "yellow") and saturation < 0.35 and value > 0.7:
        return "beige"
    if name == "orange" and value < 0.7:
        return "brown"
    if name == "red" and saturation < 0.45 and value > 0.8:
        return "pink"
    return "purple" if name == "pink" and value < 0.7 else name
