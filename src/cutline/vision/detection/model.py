"""The base class of pretrained detection and panoptic models, which caches their results for each image."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from cutline.errors import CutlineError
from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import map_successes
from cutline.media.images import DECODING_VERSION, ImageInput, ImageSource, PictureError
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import IN_PROCESS, Executor
from cutline.runtime.hub import ModelRepository
from cutline.runtime.loading import load_session
from cutline.runtime.model_directory import MANIFEST_FILENAME
from cutline.runtime.session import Array, InferenceSession, ModelSpec
from cutline.storage.cache import compute_cache_key
from cutline.vision.encoder import map_with_cache
from cutline.vision.store import ArrayCache

if TYPE_CHECKING:
    from torch import nn

DEFAULT_SIZE = 384
_VERSION = 2  # Increment when the networks or the record formats change.
_DEFAULT_BATCH_SIZE = 16
_OPENVINO_ARCHITECTURES = ("DetrForObjectDetection",)  # Verified against PyTorch with real weights.


def validate_input_size(size: int) -> None:
    if size and not (32 <= size <= 2048 and size % 32 == 0):
        raise ValueError("size must be 0, or a multiple of 32 up to 2048")


def is_tuned(repository: ModelRepository) -> bool:
    """Return whether `repository` is a model directory that Cutline trained."""
    return Path(repository.name).is_absolute() and Path(repository.name, MANIFEST_FILENAME).exists()


class DetectionModel:
    kind: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    """The suffixes of the supported transformers class names."""
    cache: ArrayCache

    def __init__(self, repository: ModelRepository, size: int, runtime: RuntimeConfig) -> None:
        if is_tuned(repository):
            raise CutlineError(f"{repository.name} is tuned already. Use a pretrained {self.kind} model here.")
        self.repository, self.config = repository, repository.read_json("config.json")
        architecture = (self.config.get("architectures") or [str(self.config.get("model_type"))])[0]
        if not architecture.endswith(self.architectures):
            raise CutlineError(
                f"{repository.name} is a {architecture}, not a {self.kind} model. Use another model or source."
            )
        if "text_config" in self.config or "text_encoder_width" in self.config:
            raise CutlineError(f"{repository.name} needs a text prompt. Use a {self.kind} model with fixed classes.")
        self.preprocessor_config = repository.read_json("preprocessor_config.json")
        size_config = self.preprocessor_config.get("size")
        fixed_size = size_config.get("height") if isinstance(size_config, dict) else None
        self.size: int = size or fixed_size or DEFAULT_SIZE
        runtime = replace(runtime, int8=False)
        if runtime.engine != "openvino" or architecture not in _OPENVINO_ARCHITECTURES:
            # These networks compute positions and boxes in the weights' dtype, and half precision is too coarse.
            runtime = replace(runtime, engine="torch", dtype="fp32")
        self._runtime = runtime
        self.key = compute_cache_key(
            repository.revision,
            self.config,
            self.preprocessor_config,
            self.size,
            str(runtime),
            DECODING_VERSION,
            _VERSION,
        )

    def compute_records(
        self, images: Iterable[ImageInput], executor: Executor = IN_PROCESS
    ) -> Generator[Array | PictureError]:
        """Yield each image's records, or its `PictureError`, in input order."""
        return map_with_cache(images, self.cache.has, self.cache.get, self.cache.put, self._compute_uncached, executor)

    def _build_network(self) -> nn.Module:
        raise NotImplementedError

    def _build_records(self, *outputs: Array) -> Array:
        """Convert the network's outputs for one image to the records that are cached."""
        raise NotImplementedError

    @cached_property
    def _session(self) -> InferenceSession:
        blank_image = np.zeros((self.size, self.size, 3), np.uint8)
        spec = ModelSpec(self.repository.name, self.key, self._build_network, lambda: [blank_image], lambda _: False)
        return load_session(spec, self._runtime)

    def _compute_uncached(self, images: dict[str, ImageSource]) -> Generator[Array | PictureError]:
        with closing(load_pixels(images.values(), self.size, Image.Resampling.BILINEAR)) as decoded_images:
            for batch in batched(decoded_images, self._runtime.batch_size or _DEFAULT_BATCH_SIZE, strict=False):
                yield from map_successes(self._run_batch, batch)

    def _run_batch(self, pixels: list[Array]) -> Iterator[Array]:
        session = self._session
        try:
            outputs = session(pixels)
        except RuntimeError as error:
            raise CutlineError(
                f"{self.repository.name} failed at input size {self.size} ({str(error).splitlines()[0]}). "
                "Set size to a value that the model supports."
            ) from error
        return map(self._build_records, *outputs)
