"""Conversion of any Pillow mode to 8-bit sRGB."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageChops, ImageFilter, ImageOps

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)  # Of data with 8, 10, 12, 14 and 16 bits
_THUMBNAIL_SIDE = 512
_LIGHT_LUMINANCE, _DARK_LUMINANCE = 230, 50  # Hard to see on white and on black, respectively


def to_srgb(image: Image.Image) -> Image.Image:
    """Return a new RGB image with the embedded profile applied and transparent parts filled."""
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        image = array_to_image(image)
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    transform = _get_srgb_transform(profile, mode) if isinstance(profile, bytes) else None
    image = transform.apply(image.convert(mode)) if transform else image.convert("RGB")
    if alpha:
        image.paste(_choose_background(image, alpha), mask=ImageOps.invert(alpha))
    return image


def _choose_background(image: Image.Image, alpha: Image.Image) -> str:
    """White, unless much of the artwork and of its outline is white too and would disappear."""
    size = (min(image.width, _THUMBNAIL_SIDE), min(image.height, _THUMBNAIL_SIDE))
    luminance = image.resize(size, Image.Resampling.NEAREST).convert("L")
    alpha = ImageOps.autocontrast(alpha.resize(size, Image.Resampling.NEAREST))
    visible = alpha.point([0] * 128 + [255] * 128)
    outline = ImageChops.subtract(visible, visible.filter(ImageFilter.MinFilter(3)))
    histograms = [luminance.histogram(mask) for mask in (visible, outline)]
    if not all(sum(counts[_LIGHT_LUMINANCE:]) > 0.15 * sum(counts) for counts in histograms):
        return "white"
    return "gray" if sum(histograms[1][:_DARK_LUMINANCE]) > 0.1 * sum(histograms[1]) else "black"


def array_to_image(array: Any) -> Image.Image:
    """Convert values of any depth, shaped (height, width) or (height, width, channels), to 8 bits a channel.

    Pillow's own conversion clips at 255.
    """
    import numpy as np

    values = np.atleast_3d(np.asarray(array))
    if values.dtype == np.uint8 or not values.size:
        values = values.astype(np.uint8)
    else:
        color_count = 3 if values.shape[2] >= 3 else 1  # Any further channel is alpha, with a range of its own.
        values = np.dstack([_scale_to_uint8(part) for part in np.split(values, [color_count], axis=2) if part.size])
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _scale_to_uint8(array: Any) -> Any:
    """Files rarely state their white level: scanners store 12 bits in 16. Use the smallest common range that fits."""
    import numpy as np

    values = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    overshoot = 1.1 if array.dtype.kind == "f" else 1
    if low == high and array.dtype.kind == "u":
        black, white = 0.0, float(np.iinfo(array.dtype).max)
    elif low < -0.1 * high or high > 65535 * overshoot:
        black, white = low, max(high, low + 1)
    elif high < 32:  # Above 1.5: high dynamic range, or class labels
        black, white = 0, high if high > 1.5 else 1
    else:
        black, white = 0, next(level for level in _WHITE_LEVELS if high <= level * overshoot)
    values -= black
    values *= 255 / (white - black)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)


def expand_bit_depth(image: Image.Image) -> Image.Image:
    """Brighten 10, 12 or 14 bits in 16-bit RGB, of which Pillow has kept only the high byte."""
    ranges = [(int(low), int(high)) for low, high in (band.getextrema() for band in image.split()[:3])]  # type: ignore[arg-type]
    white = next(level >> 8 for level in _WHITE_LEVELS[1:] if max(high for _, high in ranges) <= level >> 8)
    if white < 255 and any(low < high for low, high in ranges):
        table = [min(255, round(value * 255 / white)) for value in range(256)]
        image.paste(image.point(table * 3 + list(range(256)) * (image.mode == "RGBA")))
    return image


@lru_cache(maxsize=16)
def _get_srgb_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """Return None for sRGB, which needs no conversion, and for an invalid profile, which viewers also ignore."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        name = (source.profile.profile_description or "").lower()
        if name.startswith("srgb") and "linear" not in name and "g10" not in name:
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
