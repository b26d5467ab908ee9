"""The fields `text` and `text_boxes`: an image's visible text in reading order, and the position of each line."""

from collections.abc import Generator, Sequence
from typing import Self

from cutline.annotators.base import AnnotationOptions, Annotator
from cutline.datasets.sample import Sample
from cutline.media.failures import map_each_success
from cutline.media.images import PictureError
from cutline.outputs.fields import FieldValue, OutputField
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.vision.ocr.networks import check_ocr_installed
from cutline.vision.ocr.reader import TextLine, TextReader, join_lines


class OcrAnnotator(Annotator):
    fields = OutputField("text", str, "cutline:VisibleText"), OutputField("text_boxes", list, detail_of="text")

    def __init__(self) -> None:
        check_ocr_installed()
        self._reader = TextReader()
        self.fingerprint = self._reader.key

    @classmethod
    def from_options(cls, options: AnnotationOptions, model: str | None, runtime: RuntimeConfig) -> Self | None:
        return cls() if options.ocr else None

    def annotate(self, samples: Sequence[Sample], executor: Executor) -> Generator[Sequence[FieldValue] | PictureError]:
        results = self._reader.read_lines((sample.image for sample in samples), executor)
        return map_each_success(_build_values, results)


def _build_values(lines: list[TextLine]) -> Sequence[FieldValue]:
    boxes = [{"text": line.text, "confidence": line.confidence, "box": list(line.box)} for line in lines]
    return join_lines(lines), boxes
