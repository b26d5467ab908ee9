"""Parallel decoding of an image stream, to resized arrays or only to detect errors."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from cutline.media.decoding.formats import MAX_PIXELS
from cutline.media.decoding.pool import LARGE_IMAGE_PIXELS, WORKER_COUNT, DecoderProcess, ResizeOptions, acquire_worker
from cutline.media.decoding.worker import resize_image
from cutline.media.failures import map_each_success
from cutline.media.images import ImageInput, ImageSource, PictureError, PixelBuffer, PixelLimitError
from cutline.media.remote.fetching import MAX_CONCURRENCY, prefetch_batches, prefetch_images

if TYPE_CHECKING:  # `find_decoding_errors` does not need NumPy, which is slow to import.
    import numpy as np
    from numpy.typing import NDArray

    from cutline.media.decoding.jpeg import JpegImage

_MAX_PENDING_IMAGES = 64
_MAX_PENDING_PIXELS = 64 * 512 * 512
_GPU_READ_AHEAD_SCALE = 8  # Decoding continues while the caller generates the captions of a large batch.
_GPU_WORKER_COUNT = min(32, max(WORKER_COUNT, (os.process_cpu_count() or 1) - 1))
_MAX_CHECK_BATCH_SIZE = 32
_MIN_CHECK_BATCHES_PER_WORKER = 16  # Otherwise one worker could get most of a small set of large photos.
_CHECK_BATCH_BYTES = 16 * 1024**2
_MAX_CHECK_WORKERS = 8
_large_image_lock = threading.Lock()


class _PendingImage(NamedTuple):
    decoder: DecoderProcess
    source: ImageSource


def load_pixels(
    images: Iterable[ImageInput],
    size: int,
    resample: int,
    keep_aspect_ratio: bool = False,
    for_gpu: bool = False,
    max_long_side: int | None = None,
) -> Generator[NDArray[np.uint8] | PictureError]:
    """Yield each image's pixels resized to (size, size, 3), or its `PictureError`, in order.

    With `keep_aspect_ratio`, an image is only downscaled to fit that square or, with `max_long_side`, to a short side
    of at most `size`. `images` is consumed in the caller's thread with bounded read-ahead. Closing the generator stops
    all work. With `for_gpu`, no network competes for the cores, so decoding uses all but one of them and reads further
    ahead.
    """
    options = ResizeOptions(size, int(resample), keep_aspect_ratio, max_long_side)
    results = _process_images(
        images,
        lambda source: resize_image(source, *options),
        lambda decoder, source, max_pixels: decoder.submit_resize(source, options, max_pixels),
        size,
        for_gpu,
    )
    return map_each_success(buffer_to_array, results)


def load_jpegs(images: Iterable[ImageInput], max_size: int) -> Generator[JpegImage | PictureError]:
    """Like `load_pixels` with `keep_aspect_ratio`, but yield each image as a new JPEG without metadata."""
    from cutline.media.decoding.jpeg import compress_image

    def submit(decoder: DecoderProcess, source: ImageSource, max_pixels: int | None) -> None:
        decoder.submit_call(compress_image, source.to_portable(), max_size, max_pixels or LARGE_IMAGE_PIXELS)

    return _process_images(images, lambda source: compress_image(source, max_size), submit, max_size, False)


def _process_images[T](
    images: Iterable[ImageInput],
    process: Callable[[ImageSource], T | PictureError],
    submit: Callable[[DecoderProcess, ImageSource, int | None], None],
    size: int,
    for_gpu: bool,
) -> Generator[T | PictureError]:
    """`process` handles an image in memory, and `submit` sends any other to a worker, with an optional pixel limit."""
    max_pending = max(2, min(_MAX_PENDING_IMAGES, _MAX_PENDING_PIXELS // size**2))
    worker_count = _GPU_WORKER_COUNT if for_gpu else WORKER_COUNT
    max_pending *= _GPU_READ_AHEAD_SCALE if for_gpu else 1
    pending: deque[_PendingImage | T | PictureError] = deque()

    def receive_next() -> T | PictureError:
        if not isinstance(item := pending.popleft(), _PendingImage):
            return item
        result: T | PictureError = item.decoder.receive_result()
        if isinstance(result, PixelLimitError):
            with _large_image_lock, acquire_worker() as decoder:  # At most one very large image is in memory.
                submit(decoder, item.source, MAX_PIXELS)
                result = decoder.receive_result()
        return result

    with ExitStack() as stack, closing(prefetch_images(images)) as sources:
        pool = (stack.enter_context(acquire_worker()) for _ in range(worker_count))  # Acquired lazily.
        for source, decoder in zip(sources, cycle(pool), strict=False):
            if source.is_encoded:
                submit(decoder, source, None)
                pending.append(_PendingImage(decoder, source))
            else:  # Process it now, before the caller modifies or closes the image.
                pending.append(process(source))
            pending_limit = min(max_pending, MAX_CONCURRENCY) if source.prefetched_bytes else max_pending
            while len(pending) >= pending_limit:
                yield receive_next()
        while pending:
            yield receive_next()


def buffer_to_array(pixels: PixelBuffer) -> NDArray[np.uint8]:
    import numpy as np

    return np.frombuffer(pixels.content, np.uint8).reshape(pixels.shape)


def find_decoding_errors(images: Sequence[ImageInput]) -> Generator[PictureError | None]:
    """Yield for each image, in order, the error that `load_pixels` would return, or None."""
    with ExitStack() as stack:
        worker_count = min(_MAX_CHECK_WORKERS, os.cpu_count() or 1)
        pool = (stack.enter_context(acquire_worker()) for _ in range(worker_count))
        pending: deque[tuple[DecoderProcess, list[ImageSource]]] = deque()

        def receive_next() -> Iterable[PictureError | None]:
            decoder, batch = pending.popleft()
            response = decoder.receive_result()
            # After a crash or a timeout, retry each image of the batch individually.
            decodable = response if isinstance(response, list) else [False] * len(batch)
            indices = [index for index, is_decodable in enumerate(decodable) if not is_decodable]
            results = load_pixels((batch[index] for index in indices), 1, Image.Resampling.NEAREST)
            errors = {i: result for i, result in zip(indices, results, strict=True) if isinstance(result, PictureError)}
            return map(errors.get, range(len(batch)))

        batch_size = min(_MAX_CHECK_BATCH_SIZE, max(1, len(images) // (_MIN_CHECK_BATCHES_PER_WORKER * worker_count)))
        batches = stack.enter_context(closing(prefetch_batches(images, batch_size, _CHECK_BATCH_BYTES)))
        for batch, decoder in zip(batches, cycle(pool), strict=False):
            decoder.submit_check(batch)
            pending.append((decoder, batch))
            if len(pending) > 2 * worker_count:
                yield from receive_next()
        while pending:
            yield from receive_next()
