"""The `Annotator` interface, and the options that enable annotators. The command line imports this at start-up."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from cutline.datasets.sample import Sample
    from cutline.media.images import PictureError
    from cutline.outputs.fields import FieldValue, OutputField
    from cutline.runtime.config import RuntimeConfig
    from cutline.runtime.executor import Executor

type Examples = Mapping[str, Sequence[tuple[Sample, FieldValue]]]
"""By field name, the samples that have a human value: a table cell that is not a draft, or a correction."""


@dataclass(frozen=True, kw_only=True)
class AnnotationOptions:
    """Which fields are computed besides the caption.

    Attributes:
        keywords: A file with one keyword per line, or in Python a list. Each image gets the keywords that match it.
            `model` may then name a dual encoder, and the default model writes the captions.
        auto_keywords: Add keywords from a built-in vocabulary of objects, scenes, activities and kinds of image.
        ocr: Add the field `text`: the text that is visible in the image, in reading order. JSON also gets `text_boxes`.
        attribute: NAME=A,B,C adds the field NAME, with the value that fits the image, or empty if unsure. NAME alone
            learns the values from the table's filled rows. Repeatable; in Python a list, or a dict of lists.
    """

    keywords: str | Path | Sequence[str] | None = None
    auto_keywords: bool = False
    ocr: bool = False
    attribute: str | Sequence[str] | Mapping[str, Sequence[str] | None] | None = field(
        default=None, metadata={"is_repeatable": True}
    )


class Annotator(ABC):
    """Computes additional fields for each image. Every writer outputs the fields that it declares."""

    fields: Sequence[OutputField]
    fingerprint: str
    """A hash of everything that determines the values. Stored outputs are keyed by it."""

    @classmethod
    @abstractmethod
    def from_options(cls, options: AnnotationOptions, model: str | None, runtime: RuntimeConfig) -> Self | None:
        """Return None unless `options` enable this annotator. `model` names the image-text model, if one is given."""

    def fit(self, examples: Examples, executor: Executor) -> None:  # noqa: B027
        """Learn from the `examples` of the `is_supervised` fields, and update `fingerprint`. Precedes `annotate`."""

    @abstractmethod
    def annotate(self, samples: Sequence[Sample], executor: Executor) -> Generator[Sequence[FieldValue] | PictureError]:
        """Yield for each sample, in order, one value per field or an error."""
