"""Per-image failures as values. A stage yields one result for each image, in order: a value or a `PictureError`.

These functions apply the next stage to the values only, so that one unreadable image never stops the others.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from cutline.errors import CutlineError
from cutline.media.images import PictureError
from cutline.progress import track_progress


def require_success[T](result: T | PictureError) -> T:
    if isinstance(result, PictureError):
        raise result
    return result


def filter_successes[T](results: Iterable[T | PictureError]) -> list[T]:
    return [result for result in results if not isinstance(result, PictureError)]


def map_successes[T, R](
    function: Callable[[list[T]], Iterable[R]], results: Sequence[T | PictureError]
) -> Iterator[R | PictureError]:
    """Call the batch function `function` now, unless all `results` are failures, and merge its outputs with them."""
    outputs = iter(function(values) if (values := filter_successes(results)) else ())
    return (result if isinstance(result, PictureError) else next(outputs) for result in results)


def map_each_success[T, R](
    function: Callable[[T], R], results: Generator[T | PictureError]
) -> Generator[R | PictureError]:
    """Apply `function` lazily to each value. Closing this generator closes `results`."""
    with closing(results):
        for result in results:
            yield result if isinstance(result, PictureError) else function(result)


def zip_results(*stages: Iterable[Any]) -> Generator[tuple[Any, ...] | PictureError]:
    """For each image, the values of all `stages` or the first failure. Like `zip`, it ends with the shortest stage."""
    for results in zip(*stages, strict=False):
        yield next((result for result in results if isinstance(result, PictureError)), results)


def batch_results[T](results: Iterable[T], batch_size: int) -> Generator[list[T]]:
    """Like `itertools.batched`, but a fatal error or Ctrl-C is raised only after the results before it are yielded."""
    batch: list[T] = []
    try:
        for result in results:
            batch.append(result)
            if len(batch) == batch_size:
                yield batch
                batch = []
    except CutlineError, KeyboardInterrupt:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def track_successes[Item, T](
    title: str,
    items: Sequence[Item],
    results: Generator[T | PictureError],
    on_failure: Callable[[Item, PictureError], object],
) -> Generator[tuple[Item, T]]:
    """Yield each item with its value under the progress bar `title`, or call `on_failure` with its error."""
    with closing(results), track_progress(title, len(items)) as advance:
        for item, result in zip(items, results, strict=True):
            if isinstance(result, PictureError):
                on_failure(item, result)
            else:
                yield item, result
            advance(1)
