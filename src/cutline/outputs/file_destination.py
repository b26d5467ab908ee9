"""The base class of destinations that write in or next to image files, and text sidecars."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self, cast

from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.images import FileImage
from cutline.media.metadata.descriptions import find_existing_sidecar, read_sidecar_bytes, split_sidecar_lines
from cutline.media.metadata.provenance import Provenance
from cutline.media.metadata.xmp import sanitize_xml_text
from cutline.media.raw_pairs import ImageNameIndex
from cutline.media.remote.files import RemotePath
from cutline.outputs.destination import WriteTarget
from cutline.outputs.fields import XmpValues
from cutline.outputs.result import Caption
from cutline.storage.atomic import write_atomically
from cutline.storage.fingerprint import get_file_fingerprint


class WriteError(Exception):
    """A caption cannot be written. `args` are the suffix of the `Problem` kind and the message."""


class ImageFileGroup(NamedTuple):
    """The files of one image, such as a RAW+JPEG pair."""

    directory: Path
    names: tuple[str, ...]
    """The primary file, followed by its paired RAW files."""
    requested_names: tuple[str, ...]
    """The subset of `names` that the user passed as input."""
    stem_conflicts: tuple[str, ...]
    """Other images in the directory that have the same stem."""

    @property
    def files(self) -> list[Path]:
        return [self.directory / name for name in self.names]


class FileDestination(ABC):
    """A `Destination` with one target per image. Per-image failures are collected in `problems`."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    def find_targets(self, samples: Sequence[Sample]) -> list[WriteTarget]:
        if remote := next((file for sample in samples if isinstance(file := sample.image.file, RemotePath)), None):
            raise CutlineError(
                f"{format_parameter('write')} needs the images on a disk, but {remote} is remote. "
                f"Use {format_parameter('out')}."
            )
        targets: dict[str, WriteTarget] = {}
        for sample, group in self._group_image_files(samples):
            with self._report_errors(sample):
                target = self._create_target(sample, group)
                if not target.texts:  # Fail before captioning. A target with texts may not need to be written.
                    check_writable(self._get_output_files(group))
                first = targets.setdefault(os.path.realpath(target.file), target)
                if first is not target and not group.files[0].samefile(cast(Path, first.sample.image.path)):
                    raise WriteError("shared", f"{target.file.name} is linked to the sidecar of {first.sample.name}")
        return list(targets.values())

    def write(self, captions: Sequence[tuple[WriteTarget, Caption]]) -> None:
        for target, caption in captions:
            with self._report_errors(target.sample):
                variants, group = self.get_stored_variants(caption.caption), cast(ImageFileGroup, target.location)
                if not variants and not caption.annotations:
                    raise WriteError("empty", "its caption is empty, so nothing was written")
                files = self._get_output_files(group)
                if variants and self._read_texts(group, files) != target.texts:
                    raise WriteError("changed", "its caption was changed during the run and was not overwritten")
                if (fields := caption.encode_xmp()) or variants:
                    check_writable(files)
                    digest = target.settings_digest
                    provenance = Provenance(digest, caption.confidence, caption.image_key) if digest else None
                    self._write_caption(group, files, variants, fields or XmpValues({}, {}), provenance)

    @abstractmethod
    def get_stored_variants(self, caption: str) -> tuple[str, ...]: ...

    @abstractmethod
    def _get_output_files(self, group: ImageFileGroup) -> list[Path]:
        """The files to write, which need not exist yet."""

    @abstractmethod
    def _read_texts(self, group: ImageFileGroup, files: list[Path]) -> tuple[str, ...]: ...

    @abstractmethod
    def _write_caption(
        self,
        group: ImageFileGroup,
        files: list[Path],
        variants: tuple[str, ...],
        fields: XmpValues,
        provenance: Provenance | None,
    ) -> None:
        """`provenance` is None if the caption is human text."""

    def _create_target(self, sample: Sample, group: ImageFileGroup) -> WriteTarget:
        files = self._get_output_files(group)
        return WriteTarget(sample, files[0], self._read_texts(group, files), group)

    def _check_image(self, image: Path) -> None:
        """Raise `WriteError` if this destination cannot store a caption for `image`."""
        if not image.is_file():
            raise WriteError("missing", "no such file")

    def _group_image_files(self, samples: Sequence[Sample]) -> Iterator[tuple[Sample, ImageFileGroup]]:
        """Drafts are recorded for one file per image, so each sample uses the file that `read_directory` selects."""
        resolve_path = cache(Path.resolve)
        index_directory = cache(lambda directory: ImageNameIndex(os.listdir(directory)))  # noqa: PTH208
        groups: dict[tuple[Path, str], tuple[Sample, ImageFileGroup]] = {}
        for sample in samples:
            with self._report_errors(sample):
                if (image := sample.image.path) is None:
                    raise WriteError("no-file", f"is not a standalone file; use {format_parameter('out')}")
                self._check_image(image)
                directory = resolve_path(image.parent)
                names = tuple(index_directory(directory).get_paired_files(image.name))
                conflicts = tuple(index_directory(directory).get_stem_conflicts(image.name))
                key = directory, names[0]
                primary_sample, group = groups.get(key) or (None, ImageFileGroup(directory, names, (), conflicts))
                if image.name not in group.requested_names:
                    group = group._replace(requested_names=(*group.requested_names, image.name))
                    if image.name == names[0]:
                        primary_sample = sample
                groups[key] = primary_sample or replace(sample, image=FileImage(image.with_name(names[0]))), group
        yield from groups.values()

    def _report_errors(self, sample: Sample) -> AbstractContextManager[None]:
        return report_write_errors(self.problems, sample.name)


@contextmanager
def report_write_errors(problems: list[Problem], name: str) -> Iterator[None]:
    try:
        yield
    except WriteError as error:
        kind, message = error.args
    except ValueError as error:
        kind, message = "damaged", f"{error}; the file was not modified"
    except OSError as error:
        kind, message = "failed", f"its caption cannot be written ({error.strerror or error})"
    else:
        return
    problems.append(Problem(f"unwritten-{kind}", name, message))


@contextmanager
def rewrite_atomically(file: Path) -> Iterator[Path]:
    """Like `write_atomically`, but follows symlinks, keeps attributes, and fails if `file` is modified concurrently."""
    resolved_path = Path(os.path.realpath(file))
    fingerprint = get_file_fingerprint(resolved_path)
    with write_atomically(resolved_path, keep_attributes=bool(fingerprint)) as temporary_path:
        yield temporary_path
        if get_file_fingerprint(resolved_path) != fingerprint:
            raise WriteError("changed", f"{file.name} was changed during the run and was not overwritten")


def check_writable(files: list[Path]) -> None:
    """An atomic rename would silently replace a read-only file."""
    for file in files:
        resolved_path = Path(os.path.realpath(file))
        for path, name in ((resolved_path, file.name), (resolved_path.parent, "its directory")):
            if path.exists() and not (
                os.access(path, os.W_OK) and (path.stat().st_mode & 0o222 or _is_windows_directory(path))
            ):
                raise WriteError("read-only", f"{name} is read-only; allow writing, or use {format_parameter('out')}")


def _is_windows_directory(path: Path) -> bool:
    """Windows sets the read-only attribute on writable directories that have a custom icon."""
    return sys.platform == "win32" and path.is_dir()


class TextSidecars(FileDestination):
    """Writes `a.txt` next to `a.jpg`, as trainers of image models expect: one line of UTF-8."""

    def get_stored_variants(self, caption: str) -> tuple[str, ...]:
        line = " ".join(sanitize_xml_text(caption).split())
        return (line,) if line else ()

    def _get_output_files(self, group: ImageFileGroup) -> list[Path]:
        file = group.files[0].with_suffix(".txt")
        if group.stem_conflicts:
            raise WriteError(
                "shared", f"would share {file.name} with {', '.join(group.stem_conflicts)}; rename one of them"
            )
        if file == group.files[0]:
            raise WriteError("shared", "has the same name as its caption file; rename it")
        return [find_existing_sidecar(file) or file]

    def _read_texts(self, group: ImageFileGroup, files: list[Path]) -> tuple[str, ...]:
        if not find_existing_sidecar(files[0]):
            return ()
        try:
            return split_sidecar_lines(read_sidecar_bytes(files[0]).decode("utf-8-sig"), files[0])
        except UnicodeDecodeError:
            raise WriteError("damaged", f"{files[0].name} was not modified; save it as UTF-8, or delete it") from None

    def _write_caption(
        self,
        group: ImageFileGroup,
        files: list[Path],
        variants: tuple[str, ...],
        fields: XmpValues,
        provenance: Provenance | None,
    ) -> None:
        if variants:
            with rewrite_atomically(files[0]) as temporary_path:
                temporary_path.write_bytes(variants[0].encode() + b"\n")
