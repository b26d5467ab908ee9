"""The interface of rescorers that rerank finished captions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cutline.generation.config import Candidate
from cutline.media.images import ImageSource, to_image_source
from cutline.vision.store import ImageFeatures


@dataclass(frozen=True)
class Candidates:
    """The distinct captions that the search generated for one image, best first. There are at least two."""

    image: ImageSource
    encoded: ImageFeatures | None
    """The features from the caption model's encoder. None if its backend does not expose them."""
    texts: Sequence[str]
    scores: Sequence[float]
    """The search scores: each log-probability divided by a power of the caption's length."""
    key: str = ""
    """A hash of the image's content."""

    @property
    def picture(self) -> Any:
        """The image as it was passed in: a path, a Pillow image or bytes."""
        return to_image_source(self.image).unwrap()

    @classmethod
    def from_n_best(
        cls, image: ImageSource, key: str, features: ImageFeatures | None, n_best: Sequence[Candidate]
    ) -> Candidates:
        texts, _, scores, *_ = zip(*n_best, strict=True)
        return cls(image, features, texts, scores, key)


class Rescorer(Protocol):
    def score(self, batch: Sequence[Candidates]) -> Sequence[Sequence[float]]:
        """Return a score for each text of each image. Higher is better. A `PictureError` fails only its image."""
