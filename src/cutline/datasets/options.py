"""`DataOptions`. The command line imports this module at start-up, so it has no heavy imports."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read an annotation file.

    Attributes:
        images: The directory or URL that holds the images, if they are neither beside the file nor in images/.
        image_column: The column that names the images.
        text_column: The column that holds the captions.
        group_column: The column whose equal values stay in one split.
        download: Fetch the images that a table gives as HTTP URLs.
    """

    images: str | Path | None = None
    image_column: str | None = None
    text_column: str | None = None
    group_column: str | None = None
    download: bool = False
