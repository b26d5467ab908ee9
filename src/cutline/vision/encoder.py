"""`ImageEncoder`: returns cached image features, and decodes, encodes and caches the images that have none."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cutline.errors import CutlineError
from cutline.media.decoding.blank import detect_solid_color
from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import map_successes, zip_results
from cutline.media.images import ImageInput, ImageSource, PictureError, to_image_source
from cutline.media.remote.fetching import prefetch_batches
from cutline.runtime.config import RuntimeConfig, check_not_forked
from cutline.runtime.executor import IN_PROCESS, BatchJob, Executor
from cutline.runtime.loading import load_session
from cutline.runtime.session import Array, InferenceSession
from cutline.storage.cache import compute_cache_key
from cutline.vision.backbone import Backbone, EncoderConfig
from cutline.vision.distributed import compute_features, compute_keys, resolve_model_path
from cutline.vision.store import FeatureStore, ImageFeatures

if TYPE_CHECKING:
    from torch import Tensor

_WINDOW_SIZE = 2048  # The number of images that are looked up in the cache at a time.
_DISTRIBUTED_WINDOW_SIZE = 1 << 18  # Each window restarts a distributed executor's workers.
_BATCH_PIXELS = {True: 32 * 224**2, False: 256 * 224**2}  # Keyed by whether the device is the CPU.


class ImageEncoder:
    def __init__(
        self, config: EncoderConfig, runtime: RuntimeConfig, tuned_weights: Mapping[str, Tensor] | None = None
    ) -> None:
        self.backbone = backbone = Backbone(config, tuned_weights)
        self.config = replace(config, model=backbone.repository.name, revision=backbone.repository.revision)
        self.runtime, self._tuned_weights = runtime, tuned_weights
        self.store = FeatureStore(
            compute_cache_key(backbone.spec.key, str(self.runtime)), backbone.grid_size**2, backbone.hidden_size
        )
        default_batch_size = max(8, _BATCH_PIXELS[runtime.device_type == "cpu"] // backbone.image_size**2)
        self._batch_size = runtime.batch_size or default_batch_size

    @cached_property
    def _session(self) -> InferenceSession:
        return load_session(self.backbone.spec, self.runtime)

    @property
    def max_tokens(self) -> int:
        return self.backbone.grid_size**2

    def unload(self) -> None:
        """See `InferenceSession.unload`."""
        if "_session" in vars(self):
            self._session.unload()

    def get_cached(self, key: str) -> ImageFeatures | None:
        return self.store.get(key)

    def pin_features(self, keys: Collection[str]) -> AbstractContextManager[None]:
        return self.store.pin_features(keys)

    def encode(
        self, images: Iterable[ImageInput], executor: Executor = IN_PROCESS
    ) -> Generator[ImageFeatures | PictureError]:
        """Yield each image's features, or its `PictureError`, in input order."""
        store, compute = self.store, partial(self.encode_uncached, executor=executor)
        return map_with_cache(images, store.has, store.get, lambda _, features: store.put(features), compute, executor)

    def encode_uncached(
        self, images: dict[str, ImageSource], executor: Executor
    ) -> Generator[ImageFeatures | PictureError]:
        """Encode `images`, which are indexed by content key, without the store."""
        load_model = partial(
            _load_on_worker, self.config, resolve_model_path(self.config.model), self._tuned_weights, self.store.key
        )
        job = BatchJob(ImageEncoder._encode_items, self, load_model, self.runtime, self._batch_size)
        return compute_features(executor, job, images)

    def _encode_items(self, items: list[tuple[ImageSource, str]]) -> Generator[ImageFeatures | PictureError]:
        images, keys = [image for image, _ in items], [key for _, key in items]
        size, resample, for_gpu = self.backbone.image_size, self.backbone.resample, self.runtime.device != "cpu"
        with closing(load_pixels(images, size, resample, for_gpu=for_gpu)) as decoded_images:
            current_results: Iterator[ImageFeatures | PictureError] = iter(())
            for batch in batched(zip_results(decoded_images, keys), self._batch_size, strict=False):
                # The next batch runs while the caller consumes the previous one.
                previous_results, current_results = current_results, map_successes(self._start_batch, batch)
                yield from previous_results
            yield from current_results

    def _start_batch(self, batch: Sequence[tuple[Array, str]]) -> Iterator[ImageFeatures]:
        outputs = self.encode_pixels([pixels for pixels, _ in batch])
        return (
            ImageFeatures(key, tokens, pooled, solid_color=detect_solid_color(pixels))
            for (pixels, key), (tokens, pooled) in zip(batch, outputs, strict=True)
        )

    def encode_pixels(self, pixels: Sequence[Array]) -> Iterator[tuple[Array, ...]]:
        """Yield the tokens and pooled vector of each array in `pixels`, which must have the backbone's `image_size`."""
        return self._iterate_outputs(self._session.start_inference(pixels)) if pixels else iter(())

    def _iterate_outputs(self, wait_for_outputs: Callable[[], tuple[Array, ...]]) -> Iterator[tuple[Array, ...]]:
        # Round to the cache's dtype, so that cached and uncached runs generate the same captions.
        outputs = [output.astype(np.float16, copy=False) for output in wait_for_outputs()]
        if not all(np.isfinite(output).all() for output in outputs):
            raise CutlineError(f"{self.config.model} overflowed on {self.runtime}. Set CUTLINE_PRECISION=fp32.")
        yield from zip(*outputs, strict=True)


def _load_on_worker(
    config: EncoderConfig,
    model: str | Path,
    tuned_weights: Mapping[str, Tensor] | None,
    store_key: str,
    runtime: RuntimeConfig,
) -> ImageEncoder:
    encoder = ImageEncoder(replace(config, model=str(model)), runtime, tuned_weights)
    if encoder.store.key != store_key:
        raise CutlineError(f"{config.model} has a different configuration on the worker than on the driver.")
    return encoder


def map_with_cache[T](
    images: Iterable[ImageInput],
    has: Callable[[str], bool],
    get: Callable[[str], T | None],
    put: Callable[[str, T], None],
    compute: Callable[[dict[str, ImageSource]], Generator[T | PictureError]],
    executor: Executor = IN_PROCESS,
) -> Generator[T | PictureError]:
    """Yield each image's result in order. Results are cached by content key, and `compute` runs on cache misses."""
    check_not_forked()
    windows: Iterable[Sequence[ImageSource]] = (
        batched(map(to_image_source, images), _DISTRIBUTED_WINDOW_SIZE, strict=False)
        if executor.is_distributed
        else prefetch_batches(images, _WINDOW_SIZE)
    )
    for window in windows:
        fingerprints = [image.get_fingerprint() for image in window]
        keys = compute_keys(executor, window)
        uncached_indices: dict[str, int] = {}
        for index, key in enumerate(keys):
            if isinstance(key, str) and key not in uncached_indices and not has(key):
                uncached_indices[key] = index
        with closing(compute({key: window[index] for key, index in uncached_indices.items()})) as computed_results:
            for index, (image, key) in enumerate(zip(window, keys, strict=True)):
                if isinstance(key, PictureError):
                    yield key
                elif uncached_indices.get(key) != index and (cached_result := get(key)) is not None:
                    yield cached_result
                else:
                    (result,) = (
                        [next(computed_results)] if uncached_indices.get(key) == index else compute({key: image})
                    )
                    # A file that changed since it was hashed must not be stored under its old content's key.
                    is_unchanged = image.get_fingerprint() == fingerprints[index]
                    if is_unchanged and not isinstance(result, PictureError):
                        put(key, result)
                    yield result
