"""Encodes an image's regions (boxes, panoptic masks or cell clusters) as tokens, with or without its grid tokens."""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, repeat
from math import isqrt
from typing import Any, Literal

import numpy as np
from PIL import Image

from cutline.errors import CutlineError
from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import map_successes, zip_results
from cutline.media.images import ImageInput, ImageSource, PictureError
from cutline.runtime.executor import IN_PROCESS, Executor
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.vision.detection.model import validate_input_size
from cutline.vision.detection.panoptic import DEFAULT_SEGMENTER, Segmenter
from cutline.vision.detector import DEFAULT_DETECTOR, Detections, Detector
from cutline.vision.encoder import ImageEncoder, map_with_cache
from cutline.vision.geometry import boxes_to_cell_weights, masks_to_boxes, masks_to_cell_weights
from cutline.vision.store import ArrayCache, ImageFeatures

_VERSION = 1  # Increment when a change to region detection, pooling or cropping alters the tokens.
_BATCH_SIZE = 32
_CROP_SOURCE_SIZE = 672  # Crops are taken at this resolution, so that small regions keep their detail.
_FILL_COLOR = (124, 116, 104)  # The ImageNet mean, which most encoders normalize to about zero.


def cluster_cells(grids: Sequence[Array], count: int) -> Array:
    """Cluster each (cells, hidden_size) grid into `count` connected masks: (images, count, grid_size, grid_size).

    This is Ward's method (1963) on L2-normalized tokens, restricted to merging adjacent clusters. It is deterministic:
    ties go to the first pair. The masks are sorted by descending area.
    """
    cell_count, grid_size, batch = len(grids[0]), isqrt(len(grids[0])), np.arange(len(grids))
    rows, columns = np.divmod(np.arange(cell_count), grid_size)
    adjacency = np.tile(abs(rows - rows[:, None]) + abs(columns - columns[:, None]) == 1, (len(grids), 1, 1))
    costs = np.stack([_compute_cosine_distances(grid) for grid in grids])  # (images, cells, cells)
    merge_costs = np.where(adjacency, costs, np.inf)
    sizes, assignments = np.ones((len(grids), cell_count), np.float32), np.tile(np.arange(cell_count), (len(grids), 1))
    for _ in range(cell_count - count):
        target, source = np.divmod(merge_costs.reshape(len(grids), -1).argmin(1), cell_count)
        target_size, source_size = sizes[batch, target, None], sizes[batch, source, None]
        # The Lance-Williams update of the cost between the merged cluster and every other.
        merged = (target_size + sizes) * costs[batch, target] + (source_size + sizes) * costs[batch, source]
        merged = (merged - sizes * costs[batch, target, source, None]) / (target_size + source_size + sizes)
        neighbors = adjacency[batch, target] | adjacency[batch, source]
        neighbors[batch, target] = neighbors[batch, source] = False
        for matrix, row, fill_value in (
            (costs, merged, 0),
            (adjacency, neighbors, False),
            (merge_costs, np.where(neighbors, merged, np.inf), np.inf),
        ):
            matrix[batch, target] = matrix[batch, :, target] = row
            matrix[batch, source] = matrix[batch, :, source] = fill_value
        sizes[batch, target], sizes[batch, source] = (target_size + source_size)[:, 0], 0
        assignments = np.where(assignments == source[:, None], target[:, None], assignments)
    largest = np.argsort(-sizes, 1, kind="stable")[:, :count]
    return np.asarray(assignments[:, None] == largest[:, :, None]).reshape(len(grids), -1, grid_size, grid_size)


def _compute_cosine_distances(grid: Array) -> Array:
    tokens = grid.astype(np.float32)
    products = tokens @ tokens.T
    norms = np.sqrt(products.diagonal()).clip(1e-6)
    return np.asarray(1 - products / (norms * norms[:, None]))


@dataclass(frozen=True)
class RegionsConfig:
    source: Literal["none", "boxes", "panoptic", "clusters"] = "none"
    model: str | None = None
    """The detection or panoptic model. The default is DETR."""
    revision: str | None = None
    count: int = 10
    """The maximum number of regions per image."""
    features: Literal["pooled", "cropped"] = "pooled"
    """`pooled` averages the grid cells under a region. `cropped` crops the region and encodes it separately."""
    grid: bool = True
    """Whether the grid tokens precede the region tokens. If false, they are omitted."""
    threshold: float | None = None
    """The score that a region must exceed. By default a tuned detector's own, or else 0.5."""
    size: int = 0
    """The model's input size in pixels. With 0, the model's fixed size if it has one."""

    def __post_init__(self) -> None:
        if not (1 <= self.count <= 100 and 0 <= (self.threshold or 0) < 1):
            raise ValueError("count must be from 1 to 100, and threshold at least 0 and below 1")
        validate_input_size(self.size)


class RegionEncoder:
    """Has the interface of `ImageEncoder`. Each token also has a box and its weights over the grid cells."""

    def __init__(self, grid_encoder: ImageEncoder, config: RegionsConfig) -> None:
        self.grid_encoder, self.config = grid_encoder, config
        if config.source == "none" and not config.grid:
            raise CutlineError("regions.grid = false leaves the decoder no tokens. Also set regions.source.")
        self._detector: Detector | Segmenter | None = None
        runtime, options = grid_encoder.runtime, dict[str, Any](size=config.size, threshold=config.threshold)
        if config.source == "boxes":
            options |= {"device": runtime.device, "batch_size": runtime.batch_size}
            self._detector = Detector(config.model or DEFAULT_DETECTOR, config.revision, **options)
        elif config.source == "panoptic":
            self._detector = Segmenter(config.model or DEFAULT_SEGMENTER, config.revision, runtime, **options)
        if self._detector:
            self.config = replace(
                config, model=self._detector.repository.name, revision=self._detector.repository.revision
            )
        elif config.model:
            raise CutlineError(f'regions.model is not used by the source "{config.source}". Use boxes or panoptic.')
        if config.source == "none":
            return
        grid_size, hidden_size = grid_encoder.backbone.grid_size, grid_encoder.backbone.hidden_size
        if config.source == "clusters" and config.count > grid_size**2:
            raise CutlineError(
                f"A grid of {grid_size**2} cells cannot form {config.count} clusters. Lower regions.count."
            )
        self._record_dtype = np.dtype(
            [("token", "<f2", hidden_size), ("box", "<f4", 4), ("cell_weights", "<f4", (grid_size**2,))]
        )
        settings = config.count, config.features, config.grid
        key = compute_cache_key(grid_encoder.store.key, self._detector and self._detector.key, settings, _VERSION)
        self._cache = ArrayCache("tokens", key, self._record_dtype, max_rows=config.count)
        self._cell_weights = np.eye(grid_size**2, dtype=np.float32)
        self._cell_boxes = masks_to_boxes(self._cell_weights.reshape(-1, grid_size, grid_size))

    @property
    def max_tokens(self) -> int:
        return self.config.grid * self.grid_encoder.max_tokens + (self.config.source != "none") * self.config.count

    def get_cached(self, key: str) -> ImageFeatures | None:
        features = self.grid_encoder.get_cached(key)
        if self.config.source == "none" or features is None:
            return features
        regions = self._cache.get(key)
        return None if regions is None else self._append_regions(features, regions)

    def pin_features(self, keys: Collection[str]) -> AbstractContextManager[None]:
        return self.grid_encoder.pin_features(keys)  # A pin applies to every token cache.

    def encode(
        self, images: Iterable[ImageInput], executor: Executor = IN_PROCESS
    ) -> Generator[ImageFeatures | PictureError]:
        """Yield each image's features, or its `PictureError`, in input order."""
        if self.config.source == "none":
            return self.grid_encoder.encode(images, executor)
        compute = partial(self._encode_uncached, executor=executor)
        return map_with_cache(images, self._is_cached, self.get_cached, self._store_regions, compute, executor)

    def _is_cached(self, key: str) -> bool:
        return self._cache.has(key) and self.grid_encoder.store.has(key)

    def _store_regions(self, key: str, features: ImageFeatures) -> None:
        start = self.config.grid * self.grid_encoder.max_tokens
        parts = [part[start:] for part in (features.tokens, features.boxes, features.cell_weights) if part is not None]
        self._cache.put(key, np.rec.fromarrays(parts, self._record_dtype))

    def _append_regions(self, features: ImageFeatures, regions: Array) -> ImageFeatures:
        cells = slice(None if self.config.grid else 0)
        return features._replace(
            tokens=np.concatenate([features.tokens[cells], regions["token"]]),
            boxes=np.concatenate([self._cell_boxes[cells], regions["box"]]),
            cell_weights=np.concatenate([self._cell_weights[cells], regions["cell_weights"]]),
        )

    def _encode_uncached(
        self, uncached_images: dict[str, ImageSource], executor: Executor
    ) -> Generator[ImageFeatures | PictureError]:
        images, is_cropped = list(uncached_images.values()), self.config.features == "cropped"
        with ExitStack() as stack:
            grids = stack.enter_context(closing(self.grid_encoder.encode(images, executor)))
            detections = stack.enter_context(closing(self._detector.detect(images))) if self._detector else repeat(None)
            decoded_images = load_pixels(images, _CROP_SOURCE_SIZE, self.grid_encoder.backbone.resample)
            pixels = stack.enter_context(closing(decoded_images)) if is_cropped else repeat(None)
            for batch in batched(zip_results(grids, detections, pixels), _BATCH_SIZE, strict=False):
                yield from map_successes(self._encode_regions, batch)

    def _encode_regions(
        self, batch: Sequence[tuple[ImageFeatures, Detections | None, Array | None]]
    ) -> Iterator[ImageFeatures]:
        clusters = iter(() if self._detector else cluster_cells([grid.tokens for grid, *_ in batch], self.config.count))
        for grid, detections, pixels in batch:
            yield self._compute_region_features(grid, *self._get_boxes_and_masks(detections or next(clusters)), pixels)

    def _get_boxes_and_masks(self, regions: Detections | Array) -> tuple[Array, Array | None]:
        if not isinstance(regions, Detections):
            return masks_to_boxes(regions), regions
        if not regions.labels and not self.config.grid:
            return np.array([[0, 0, 1, 1]], np.float32), None
        return regions.boxes[: self.config.count], None if regions.masks is None else regions.masks[: self.config.count]

    def _compute_region_features(
        self, features: ImageFeatures, boxes: Array, masks: Array | None, pixels: Array | None
    ) -> ImageFeatures:
        regions, grid_size = np.empty(len(boxes), self._record_dtype), self.grid_encoder.backbone.grid_size
        cell_weights = (
            boxes_to_cell_weights(boxes, grid_size) if masks is None else masks_to_cell_weights(masks, grid_size)
        )
        regions["box"], regions["cell_weights"] = boxes, cell_weights
        if pixels is None:
            regions["token"] = cell_weights @ features.tokens.astype(np.float32)
        elif len(boxes):
            image, region_masks = Image.fromarray(pixels), repeat(None) if masks is None else masks
            crops = [self._crop_region(image, box, mask) for box, mask in zip(boxes, region_masks, strict=False)]
            # Use the mean token, because some encoders' pooled vectors are not in the same space as their tokens.
            regions["token"] = [
                tokens.astype(np.float32).mean(0) for tokens, _ in self.grid_encoder.encode_pixels(crops)
            ]
        return self._append_regions(features, regions)

    def _crop_region(self, image: Image.Image, box: Array, mask: Array | None) -> Array:
        size = (self.grid_encoder.backbone.image_size,) * 2
        crop = image.resize(size, self.grid_encoder.backbone.resample, tuple(box * image.width))
        if mask is not None:
            crop_mask = Image.fromarray(mask).resize(size, Image.Resampling.NEAREST, tuple(box * len(mask)))
            crop = Image.composite(crop, Image.new("RGB", size, _FILL_COLOR), crop_mask)
        return np.asarray(crop)
