"""The interface of outputs that may already hold human text: sidecars, embedded metadata and table columns."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self, runtime_checkable

from cutline.datasets.sample import Sample
from cutline.errors import Problem
from cutline.outputs.result import Caption


class WriteTarget(NamedTuple):
    """The location and current content of one caption."""

    sample: Sample
    file: Path
    """The file that stores the caption. It need not exist yet."""
    texts: tuple[str, ...]
    """Every text that writing the caption would replace."""
    location: object = None
    """A destination-specific address, such as a table cell."""
    text_file: Path | None = None
    """The file that `texts` were read from, if it is not `file`."""
    is_complete: bool = True
    """False if one of the target's files has no text, so it must be written even if `texts` are current."""
    settings_digest: str | None = None
    """Set by the caller of `write`: the settings digest if the caption is a draft, None if it is human text."""


class Destination(Protocol):
    """Reads and writes targets. The caller decides whether a text may be replaced."""

    problems: list[Problem]
    """Images that have no target or whose target could not be written. Appended to during the run."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None:
        """Keep the captions written so far, even after an exception."""

    def find_targets(self, samples: Sequence[Sample]) -> list[WriteTarget]:
        """Return the samples' targets without modifying any file."""

    def get_stored_variants(self, caption: str) -> tuple[str, ...]:
        """Return every text that would be read back after writing `caption`, such as a truncated alt text."""

    def write(self, captions: Sequence[tuple[WriteTarget, Caption]]) -> None:
        """Skip targets whose texts changed since `find_targets`. For an empty caption, write only its fields."""


@runtime_checkable
class MultiFieldDestination(Protocol):
    """A destination that writes one caption to several fields, of which a user may correct only one."""

    def replace_drafts(self, target: WriteTarget, drafts: Collection[str], correction: str) -> None:
        """Write `correction` to each field that holds one of `drafts`, and change no other field."""
