"""The decoder's worker process. It isolates the main process from a decoder that crashes or hangs."""

import operator
import os
import pickle
import signal
import sys
from collections.abc import Callable

from PIL import Image

from cutline.media.decoding.formats import MAX_PIXELS
from cutline.media.images import ImageSource, PictureError, PixelBuffer, is_decodable, load_image


def resize_image(
    source: ImageSource,
    size: int,
    resample: int,
    keep_aspect_ratio: bool = False,
    max_long_side: int | None = None,
    max_pixels: int = MAX_PIXELS,
) -> PixelBuffer | PictureError:
    """Resize to `size` by `size` pixels or, with `keep_aspect_ratio`, downscale to fit `size` by `max_long_side`."""
    try:
        image = load_resized_image(source, size, resample, keep_aspect_ratio, max_long_side, max_pixels)
    except PictureError as error:
        return error
    return PixelBuffer((image.height, image.width, 3), bytearray(image.tobytes()))


def load_resized_image(
    source: ImageSource, size: int, resample: int, keep_aspect_ratio: bool, max_long_side: int | None, max_pixels: int
) -> Image.Image:
    image = load_image(source, size, max_pixels=max_pixels)
    if not keep_aspect_ratio:
        return image.resize((size, size), resample, reducing_gap=3)
    long_side = max_long_side or size
    bounds = (long_side, size) if image.width > image.height else (size, long_side)
    image.thumbnail(bounds, Image.Resampling(resample), 3)
    return image


def check_images(sources: list[ImageSource], max_pixels: int) -> list[bool]:
    return [is_decodable(source, max_pixels) for source in sources]


_OPERATIONS: dict[str, Callable[..., object]] = {"resize": resize_image, "check": check_images, "call": operator.call}


def serve_requests() -> None:
    """Signal readiness, then respond to each request on standard input until EOF."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    with os.fdopen(os.dup(1), "wb") as responses:
        os.dup2(2, 1)  # Keep a decoding library's output out of the response stream.
        response: object = None
        while True:
            responses.write(pickle.dumps(response, protocol=5))
            responses.flush()
            try:
                operation, *arguments = pickle.load(sys.stdin.buffer)
            except EOFError:
                return
            response = _OPERATIONS[operation](*arguments)


if __name__ == "__main__":
    serve_requests()
