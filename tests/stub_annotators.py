"""Annotators with every kind of field, and a caption backend, whose outputs follow from an image's first pixel."""

import math

from PIL import Image

from cutline.annotators.base import Annotator
from cutline.annotators.registry import ANNOTATORS
from cutline.backends.base import BackendResult, CaptionBackend
from cutline.backends.registry import BACKENDS
from cutline.generation.config import Candidate
from cutline.media.images import PictureError, compute_content_key, load_image
from cutline.outputs.fields import KEYWORDS, OutputField

COLORS = ("red", "green", "blue")


def get_color(image):
    pixel = load_image(image, 8).getpixel((0, 0))
    return COLORS[pixel.index(max(pixel))]


def save_color_images(directory):
    directory.mkdir(exist_ok=True)
    for color in COLORS:
        Image.new("RGB", (64, 48), color).save(directory / f"{color}.jpg")
    return directory


class StubAnnotator(Annotator):
    fingerprint = "stub-1"

    @classmethod
    def from_options(cls, options, model, runtime):
        return cls()

    def annotate(self, samples, executor):
        for sample in samples:
            try:
                yield self.get_values(get_color(sample.image))
            except PictureError as error:
                yield error


class WordAnnotator(StubAnnotator):
    fields = (
        KEYWORDS,
        OutputField("text", str, "cutline:VisibleText"),
        OutputField("text_boxes", list, detail_of="text"),
    )

    def get_values(self, color):
        return ("square", f"{color} paint"), f"=SALE\n{color.upper()}", [{"box": [0, 0, 4, 4]}]


class ColorAnnotator(StubAnnotator):
    fields = (
        OutputField("color", str, "dc:subject", is_supervised=True),
        OutputField("color_confidence", float, detail_of="color"),
    )
    examples = None

    def fit(self, examples, executor):
        ColorAnnotator.examples = {sample.name: value for sample, value in examples["color"]}
        self.fingerprint = str(sorted(ColorAnnotator.examples.items()))

    def get_values(self, color):
        return color, 0.75


class PromptBackend(CaptionBackend):
    """Returns the prompt, or else a fixed caption."""

    fingerprint = "prompt-1"

    def generate(self, requests, config):
        for request in requests:
            candidate = Candidate(request.prompt or "A square.", math.log(0.5))
            yield BackendResult(compute_content_key(request.image), [candidate])


def register_stubs(monkeypatch):
    """Enable both annotators in every run, and the model `stub:any`."""
    monkeypatch.setitem(ANNOTATORS, "keywords", f"{__name__}:WordAnnotator")
    monkeypatch.setitem(ANNOTATORS, "color", f"{__name__}:ColorAnnotator")
    monkeypatch.setitem(BACKENDS, "stub", f"{__name__}:PromptBackend")
