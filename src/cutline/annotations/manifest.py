"""The hidden `.cutline-drafts` file, which identifies the drafts in its directory's text files and tables.

It is append-only JSON Lines, one entry for each draft. Texts and names are stored as hashes, and paths not at all.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cutline.errors import CutlineError
from cutline.media.remote.files import File

MANIFEST_NAME = ".cutline-drafts"
FORMAT_VERSION = 1


class DraftEntry(NamedTuple):
    """One generated text, in a manifest or in `record.sqlite`. The first three fields are hashes."""

    text: str
    file: str
    """The file that the text was written to."""
    image: str
    """The image's name or location."""
    image_key: str
    settings: str
    confidence: float
    time: float | None
    """When the text was generated. None if it counts as a draft only in `file`."""


def read_manifest(directory: File) -> Iterator[DraftEntry]:
    """Yield the entries, oldest first. A line torn by an interrupted append is skipped."""
    path = directory / MANIFEST_NAME
    try:
        if not path.is_file():
            return
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
                    yield _parse_entry(json.loads(line), path)
    except OSError as error:
        if isinstance(path, Path):  # A web server may return 403 for a missing or hidden file.
            raise CutlineError(f"{path}, which identifies the drafts, cannot be read ({error.strerror}).") from error


def append_to_manifest(directory: Path, entries: Iterable[DraftEntry]) -> None:
    """Do nothing if `directory` is read-only: no caption can be written there, and the writer reports that."""
    lines = [json.dumps({"version": FORMAT_VERSION, **entry._asdict()}, separators=(",", ":")) for entry in entries]
    if not (lines and os.access(directory, os.W_OK)):
        return
    path = directory / MANIFEST_NAME
    try:
        with path.open("ab") as file:
            file.write("\n".join(["", *lines]).encode())  # The leading newline terminates a torn line.
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise CutlineError(f"{path}, which identifies the drafts, cannot be written ({error.strerror}).") from error


def merge_into_manifest(directory: Path, entries: Iterable[DraftEntry]) -> None:
    """Append the `entries` that the manifest lacks, whatever their confidence and time."""
    if missing := {entry[:5]: entry for entry in entries}:
        for entry in read_manifest(directory):
            missing.pop(entry[:5], None)
        append_to_manifest(directory, missing.values())


def _parse_entry(fields: dict[str, str], path: File) -> DraftEntry:
    if int(fields["version"]) > FORMAT_VERSION:
        raise CutlineError(f"{path} was written by a later version of Cutline. Upgrade to open it.")
    text, file, image, image_key, settings = (str(fields[name]) for name in DraftEntry._fields[:5])
    time = None if fields["time"] is None else float(fields["time"])
    return DraftEntry(text, file, image, image_key, settings, float(fields["confidence"]), time)
