"""Distributed image processing: sends images to an `Executor`'s workers, and hashes and encodes them there."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cutline.media.images import FileImage, ImageSource, PictureError, try_compute_content_key
from cutline.media.remote.fetching import map_with_prefetch, prefetch_batches
from cutline.runtime.executor import IN_PROCESS, BatchJob, Executor
from cutline.storage.paths import parse_user_path
from cutline.vision.store import ImageFeatures

type ImageJob[Model, Payload, Result] = BatchJob[Model, tuple[ImageSource, Payload], Result | PictureError]
"""A job whose items are an image and any picklable value."""
MIN_DISTRIBUTED_IMAGES = 16
"""With fewer images, this process finishes before a worker could start."""


class _TransferError(PictureError):
    """A worker could not read the image's file."""


def resolve_model_path(model: str) -> str | Path:
    """Return a model directory as a `Path`, so that it is transferred to workers. Return a hub id unchanged."""
    return directory if (directory := parse_user_path(model)).is_dir() else model


def _make_portable(image: ImageSource) -> ImageSource:
    """Apply an in-memory image's orientation and color profile, which pickling loses. If invalid, use an empty file."""
    try:
        return image.to_portable()
    except PictureError:
        return FileImage(Path(os.devnull))


def map_images[Model, Payload, Result](
    executor: Executor, job: ImageJob[Model, Payload, Result], items: Sequence[tuple[ImageSource, Payload]]
) -> Generator[Result | PictureError]:
    """`executor.map_batches` for images. A failure has the same message on a worker as in this process."""
    if not executor.is_distributed:
        yield from executor.map_batches(job, items, len(items))
        return
    job = replace(job, function=partial(_mark_transfer_errors, job.function))
    results = executor.map_batches(job, ((_make_portable(image), payload) for image, payload in items), len(items))
    with closing(results):
        for (image, _), result in zip(items, results, strict=True):
            if isinstance(result, _TransferError) and isinstance(key := try_compute_content_key(image), PictureError):
                yield key
            else:
                yield result


def compute_keys(executor: Executor, images: Sequence[ImageSource]) -> list[str | PictureError]:
    """Local files are hashed by this machine's threads. URLs go to the workers, which have more bandwidth."""
    if not executor.is_distributed:
        return [try_compute_content_key(image) for image in images]
    if sum(image.needs_prefetch for image in images) < MIN_DISTRIBUTED_IMAGES:
        return list(map_with_prefetch(try_compute_content_key, images, lambda image: image.path is not None))
    job: ImageJob[str, None, str] = BatchJob(_hash_images, "", str, None, 1)
    return list(map_images(executor, job, [(image, None) for image in images]))


def compute_features[Model](
    executor: Executor, job: ImageJob[Model, str, ImageFeatures], images: Mapping[str, ImageSource]
) -> Generator[ImageFeatures | PictureError]:
    """Run `job`, whose payload is the content key, on `images`, which are indexed by that key."""
    items = [(image, key) for key, image in images.items()]
    if len(items) < MIN_DISTRIBUTED_IMAGES or not executor.is_distributed:
        return map_images(IN_PROCESS, job, items)
    job = replace(job, function=partial(_verify_keys, job.function), requires_same_runtime=True)
    return map_images(executor, replace(job, batch_size=min(job.batch_size, 256)), items)


def _hash_images(_: object, items: list[tuple[ImageSource, None]]) -> Iterator[str | PictureError]:
    return map_with_prefetch(try_compute_content_key, [image for image, _ in items], lambda image: image.needs_prefetch)


def _mark_transfer_errors(
    function: Callable[..., Iterable[Any]], model: object, items: list[tuple[ImageSource, Any]]
) -> Iterator[Any]:
    for (image, _), result in zip(items, function(model, items), strict=True):
        is_unreadable = isinstance(result, PictureError) and isinstance(try_compute_content_key(image), PictureError)
        yield _TransferError(f"readable here, but not on a Ray node: {result}") if is_unreadable else result


def _verify_keys(
    function: Callable[..., Iterable[Any]], model: object, items: list[tuple[ImageSource, str]]
) -> Iterator[Any]:
    """Hash each image again, because its result is cached under the key of the content that was read before."""
    keys = (key for _, key in items)
    for window in prefetch_batches((image for image, _ in items), len(items)):
        window_items = [(image, next(keys)) for image in window]
        for (image, key), result in zip(window_items, function(model, window_items), strict=True):
            is_unchanged = isinstance(result, PictureError) or try_compute_content_key(image) == key
            yield result if is_unchanged else PictureError("changed while it was being read")
