"""Renders images as upright sRGB JPEGs without metadata, which every browser can display."""

import io

import numpy as np
from PIL import Image

from cutline.media.clips.frames import select_frame
from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import require_success
from cutline.media.images import DECODING_VERSION, ImageSource
from cutline.server.services.catalog import Catalog, CatalogEntry
from cutline.storage.cache import compute_cache_key
from cutline.vision.store import ArrayCache

_SMALL_SIZE, _LARGE_SIZE = 384, 1600


class ThumbnailService:
    def __init__(self) -> None:
        self._cache = ArrayCache("thumbnails", f"{_SMALL_SIZE}-{DECODING_VERSION}", np.uint8)

    def get_jpeg(
        self, catalog: Catalog, entry: CatalogEntry, large: bool = False, timestamp: float | None = None
    ) -> bytes:
        """Only the small size is cached. `timestamp` selects a frame of a clip."""
        image = select_frame(catalog.get_image(entry), timestamp)
        fingerprint = entry.fingerprint if timestamp is None else compute_cache_key(entry.fingerprint, timestamp)
        if large:
            return self.render_jpeg(image, large)
        if (content := self._cache.get(fingerprint)) is None:
            self._cache.put(fingerprint, content := np.frombuffer(self.render_jpeg(image), np.uint8))
        return content.tobytes()

    def render_jpeg(self, image: ImageSource, large: bool = False) -> bytes:
        self.render_image(image, large).save(content := io.BytesIO(), "JPEG", quality=84)
        return content.getvalue()

    def render_image(self, image: ImageSource, large: bool) -> Image.Image:
        (pixels,) = load_pixels(
            [image], _LARGE_SIZE if large else _SMALL_SIZE, Image.Resampling.LANCZOS, keep_aspect_ratio=True
        )
        return Image.fromarray(require_success(pixels))
