"""A backend without a network: the caption is the color of the image's center, and the prompt if there is one."""

import math

from cutline.backends.base import BackendResult, CaptionBackend
from cutline.generation.config import Candidate
from cutline.media.images import PictureError, compute_content_key, load_image

CLASS_PATH = "tests.color_backend:ColorBackend"


class ColorBackend(CaptionBackend):
    """The model name is a format string for the caption, such as `Color {}.`"""

    def __init__(self, name, runtime, trust_code=False):
        super().__init__(name, runtime, trust_code)
        self.fingerprint = name

    def generate(self, requests, config):
        for source, prompt, _ in requests:
            try:
                image = load_image(source)
                color = bytes(image.getpixel((image.width // 2, image.height // 2))).hex()
                text = " ".join(filter(None, (self.name.replace("{}", color), prompt)))
                yield BackendResult(compute_content_key(source), [Candidate(text, math.log(0.5))])
            except PictureError as error:
                yield error
