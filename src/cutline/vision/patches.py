"""Encodes an image as a fixed number of patch tokens: its grid cells, or crops that are encoded separately.

Patch boxes have shape (patches, 4): left, top, right and bottom, as fractions of the image's size.
"""

from collections.abc import Collection, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from itertools import repeat
from math import isqrt
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import map_each_success, zip_results
from cutline.media.images import ImageInput, ImageSource, PictureError
from cutline.runtime.executor import IN_PROCESS, Executor
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.vision.detector import DEFAULT_DETECTOR, Detections, Detector
from cutline.vision.encoder import ImageEncoder, map_with_cache
from cutline.vision.geometry import get_grid_boxes
from cutline.vision.store import ArrayCache, ImageFeatures

_MIN_PATCH_FRACTION, _MAX_PATCH_FRACTION = 1 / 16, 1 / 4
_SALIENCY_MAP_SIZE = 64
_VERSION = 1  # Increment when a change to patch sampling or cropping alters the tokens.
_MICRO_BATCH_PIXELS = 256**2  # The total pixel count of the patches in one micro-batch.


def sample_random_boxes(count: int, bounds: Array, rng: np.random.Generator) -> Array:
    """Sample `count` boxes uniformly inside the box `bounds`, with sizes relative to it."""
    sizes = rng.uniform(_MIN_PATCH_FRACTION, _MAX_PATCH_FRACTION, (count, 2))
    corners = rng.uniform(0, 1 - sizes)
    start, extent = np.tile(bounds[:2], 2), np.tile(bounds[2:] - bounds[:2], 2)
    return np.asarray(start + extent * np.hstack([corners, corners + sizes]), np.float32)


def sample_salient_boxes(count: int, image: Image.Image, rng: np.random.Generator) -> Array:
    """Sample `count` boxes whose centers are drawn from the image's saliency map."""
    sizes = rng.uniform(_MIN_PATCH_FRACTION, _MAX_PATCH_FRACTION, (count, 2))
    rows, columns = np.divmod(
        rng.choice(_SALIENCY_MAP_SIZE**2, count, p=_compute_saliency(image).ravel()), _SALIENCY_MAP_SIZE
    )
    corners = ((np.stack([columns, rows], 1) + 0.5) / _SALIENCY_MAP_SIZE - sizes / 2).clip(0, 1 - sizes)
    return np.hstack([corners, corners + sizes]).astype(np.float32)


def _compute_saliency(image: Image.Image) -> Array:
    """Return a map that sums to 1: half contrast with the border color, half edge strength (for white on white)."""
    pixels = np.asarray(image.resize((_SALIENCY_MAP_SIZE, _SALIENCY_MAP_SIZE), Image.Resampling.BOX), float)
    background = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), 0)
    gradients = np.concatenate(np.gradient(pixels, axis=(0, 1)), -1)
    cues = np.stack([np.linalg.norm(values, axis=-1) for values in (pixels - background, gradients)]) + 1e-6
    return np.asarray((cues / cues.sum((1, 2), keepdims=True)).mean(0))


@dataclass(frozen=True)
class PatchesConfig:
    source: Literal["grid", "equal", "random", "salient", "objects"] = "grid"
    """`grid` uses the cells of the whole image's features. The other sources crop patches and encode each one."""
    count: int = 64
    """The number of cropped patches."""
    picture: int = 256
    """The image is resized to a square with this side, in pixels, before it is cropped."""
    detector: str = DEFAULT_DETECTOR
    """Used if `source` is `objects`."""
    revision: str | None = None

    def __post_init__(self) -> None:
        if not (1 <= self.count <= 256 and 16 <= self.picture <= 2048):
            raise ValueError("count must be from 1 to 256, and picture from 16 to 2048")
        if self.source == "equal" and isqrt(self.count) ** 2 != self.count:
            raise ValueError("count must be a square, such as 64, for equal patches")


class PatchFeatures(NamedTuple):
    key: str
    """The image's content key."""
    tokens: Array  # (patches, hidden_size), in half precision
    boxes: Array  # (patches, 4): left, top, right and bottom, as fractions of the upright image's size


class PatchEncoder:
    def __init__(self, encoder: ImageEncoder, config: PatchesConfig) -> None:
        """Takes ownership of `encoder`, which must not have run yet, because its `ModelSpec` is modified."""
        self.encoder, self.config, backbone = encoder, config, encoder.backbone
        self._uses_crops = config.source != "grid"
        self.patch_count, self.hidden_size = (
            config.count if self._uses_crops else encoder.max_tokens,
            backbone.hidden_size,
        )
        self.is_ordered = config.source in ("grid", "equal")
        """Whether a patch's index determines its position."""
        self._detector, runtime = None, encoder.runtime
        if config.source == "objects":
            self._detector = Detector(
                config.detector, config.revision, device=runtime.device, batch_size=runtime.batch_size
            )
            self.config = replace(
                config, detector=self._detector.repository.name, revision=self._detector.repository.revision
            )
        self.key = encoder.store.key
        if self._uses_crops:
            # With one small patch per micro-batch, a core would be limited by memory bandwidth.
            batch_size = max(
                backbone.spec.micro_batch_size, min(config.count, _MICRO_BATCH_PIXELS // backbone.image_size**2)
            )
            backbone.spec = replace(backbone.spec, micro_batch_size=batch_size)
            detector = self._detector and self._detector.key
            self.key = compute_cache_key(self.key, config.source, config.count, config.picture, detector, _VERSION)
            self._record_dtype = np.dtype([("token", "<f2", self.hidden_size), ("box", "<f4", 4)])
            self._cache = ArrayCache("tokens", self.key, self._record_dtype, (config.count,))

    def get_cached(self, key: str) -> PatchFeatures | None:
        if not self._uses_crops:
            features = self.encoder.get_cached(key)
            return features and self._get_grid_patches(features)
        records = self._cache.get(key)
        return None if records is None else PatchFeatures(key, records["token"], records["box"])

    def pin_features(self, keys: Collection[str]) -> AbstractContextManager[None]:
        return (self._cache if self._uses_crops else self.encoder).pin_features(keys)

    def encode(
        self, images: Iterable[ImageInput], executor: Executor = IN_PROCESS
    ) -> Generator[PatchFeatures | PictureError]:
        """Yield each image's patch features, or its `PictureError`, in input order."""
        if self._uses_crops:
            return map_with_cache(
                images, self._cache.has, self.get_cached, self._store_patches, self._encode_uncached, executor
            )
        return map_each_success(self._get_grid_patches, self.encoder.encode(images, executor))

    def _get_grid_patches(self, features: ImageFeatures) -> PatchFeatures:
        return PatchFeatures(features.key, features.tokens, get_grid_boxes(self.encoder.backbone.grid_size))

    def _store_patches(self, key: str, patches: PatchFeatures) -> None:
        self._cache.put(key, np.rec.fromarrays([patches.tokens, patches.boxes], self._record_dtype))

    def _encode_uncached(self, images: dict[str, ImageSource]) -> Generator[PatchFeatures | PictureError]:
        resample = self.encoder.backbone.resample
        with ExitStack() as stack:
            decoded_images = stack.enter_context(closing(load_pixels(images.values(), self.config.picture, resample)))
            detections = (
                stack.enter_context(closing(self._detector.detect(images.values()))) if self._detector else repeat(None)
            )
            yield from map_each_success(
                lambda values: self._encode_patches(*values), zip_results(images, decoded_images, detections)
            )

    def _encode_patches(self, key: str, pixels: Array, detections: Detections | None) -> PatchFeatures:
        backbone, image = self.encoder.backbone, Image.fromarray(pixels)
        size, boxes = (backbone.image_size, backbone.image_size), self._sample_boxes(key, image, detections).clip(0, 1)
        crops = [np.asarray(image.resize(size, backbone.resample, tuple(box * image.width))) for box in boxes]
        return PatchFeatures(key, np.array([pooled for _, pooled in self.encoder.encode_pixels(crops)]), boxes)

    def _sample_boxes(self, key: str, image: Image.Image, detections: Detections | None) -> Array:
        """Sampling is seeded with the content `key`, so an image always gets the same patches."""
        rng = np.random.default_rng(int(key, 16))
        if self.config.source == "equal":
            return get_grid_boxes(isqrt(self.patch_count))
        if self.config.source == "salient":
            return sample_salient_boxes(self.patch_count, image, rng)
        return sample_random_boxes(
            self.patch_count, detections.boxes[0] if detections and detections.labels else np.r_[0, 0, 1, 1], rng
        )
