"""Generates one result for all byte-identical images that have the same task."""

import os
import pickle
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from tempfile import SpooledTemporaryFile

from cutline.api.caption.preset import CaptionTask, Result
from cutline.backends.base import BackendResult
from cutline.media.copies import find_copies
from cutline.media.images import EncodedImage, ImageSource, try_compute_content_key

type Item = tuple[ImageSource, CaptionTask]
type GenerateResults = Callable[[Sequence[Item]], Generator[Result]]

_MAX_MEMORY_BYTES = 16 * 1024**2  # The results that wait for a copy move to a temporary file above this size.


def generate_once_per_image(
    items: Sequence[Item], generate: GenerateResults, generate_locally: GenerateResults
) -> Generator[Result]:
    """Yield a result for each of `items`, in order. `generate` receives only the first of several copies.

    A copy goes to `generate_locally` if its original failed, or if either file changed in the meantime.
    """
    original_indices = _find_originals(items)
    offsets = dict.fromkeys(original_indices.values(), 0)
    originals = [item for index, item in enumerate(items) if index not in original_indices]
    with closing(generate(originals)) as results, SpooledTemporaryFile(_MAX_MEMORY_BYTES) as saved_results:
        for index, item in enumerate(items):
            if index in original_indices:
                saved_results.seek(offsets[original_indices[index]])
                result = pickle.load(saved_results)
                if not (isinstance(result, BackendResult) and result.content_key == try_compute_content_key(item[0])):
                    (result,) = generate_locally([item])
            else:
                result = next(results)
                if index in offsets:
                    offsets[index] = saved_results.seek(0, os.SEEK_END)
                    pickle.dump(result if isinstance(result, BackendResult) else None, saved_results)
            yield result


def _find_originals(items: Sequence[Item]) -> dict[int, int]:
    """Map the index of each copy to that of its first occurrence. A remote image would have to be downloaded twice."""
    local_indices = [
        index for index, (image, _) in enumerate(items) if isinstance(image, EncodedImage) and not image.needs_prefetch
    ]
    original_indices = {}
    for group in find_copies(local_indices, lambda index: items[index][0]):
        first_indices: dict[str, int] = {}
        for index in group:
            if (first_index := first_indices.setdefault(repr(items[index][1]), index)) != index:
                original_indices[index] = first_index
    return original_indices
