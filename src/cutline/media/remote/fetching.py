"""Concurrent prefetching of remote images."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from cutline.media.images import ImageInput, ImageSource, to_image_source

MAX_CONCURRENCY = 16
_MAX_BATCH_BYTES = 256 * 1024**2


def prefetch_images(images: Iterable[ImageInput]) -> Generator[ImageSource]:
    """Yield `images` in order, with remote content loaded, so that hashing and decoding send no requests."""
    sources = map(to_image_source, images)
    return map_with_prefetch(lambda source: source.prefetch(), sources, lambda source: source.needs_prefetch)


def prefetch_batches(
    images: Iterable[ImageInput], batch_size: int, max_bytes: int = _MAX_BATCH_BYTES
) -> Generator[list[ImageSource]]:
    """Like `prefetch_images`, in batches of `batch_size`. A batch ends early when its content reaches `max_bytes`."""
    batch: list[ImageSource] = []
    byte_count = 0
    with closing(prefetch_images(images)) as sources:
        for source in sources:
            batch.append(source)
            byte_count += source.prefetched_bytes
            if len(batch) == batch_size or byte_count >= max_bytes:
                yield batch
                batch, byte_count = [], 0
    if batch:
        yield batch


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], is_io_bound: Callable[[T], bool]
) -> Generator[R]:
    """Like `map`, but the items for which `is_io_bound` is true are processed ahead in a thread pool."""
    pool, pending = ThreadPoolExecutor(MAX_CONCURRENCY), deque[Future[R]]()
    try:
        for item in items:
            if is_submitted := is_io_bound(item):
                pending.append(pool.submit(function, item))
            while len(pending) > MAX_CONCURRENCY * is_submitted:
                yield pending.popleft().result()
            if not is_submitted:
                yield function(item)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
