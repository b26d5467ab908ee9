"""Reads a WebDataset shard: a tar archive in which consecutive files with the same key are one sample."""

import json
import tarfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from cutline.datasets.directories import is_ignored
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.shards.base import Shard, ShardError
from cutline.errors import Problem, format_parameter
from cutline.media.images import BytesImage, EncodedImage, ImageSource, is_image_name
from cutline.media.remote.files import MAX_IMAGE_BYTES
from cutline.media.text_files import decode_text, extract_texts

_TEXT_EXTENSIONS = ("txt", "text", "caption", "cls", "json")


class Member(NamedTuple):
    key: str
    """The path up to the first dot of the file name. A member that belongs to no sample has the preceding key."""
    extension: str
    """The rest of the name, in lower case. Empty for a member that belongs to no sample."""
    header: tarfile.TarInfo
    stream: IO[bytes] | None
    """The content of a regular file, which is readable until the next member is requested."""


class _StrictTarInfo(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive, which would lose samples silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined, unused-ignore]
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


@dataclass(frozen=True, slots=True)
class _MemberImage(EncodedImage):
    """A byte range of an uncompressed archive."""

    archive_path: Path
    offset: int
    size: int

    def open_stream(self) -> Any:
        with self.archive_path.open("rb") as file:
            file.seek(self.offset)
            return BytesImage(file.read(self.size)).open_stream()

    def get_size(self) -> int:
        return self.size

    def to_portable(self) -> ImageSource:
        with suppress(OSError):  # With the path, Ray would transfer the whole archive for each image.
            return BytesImage(self.open_stream().read())
        return self


class WebDatasetShard(Shard):
    def iter_members(self) -> Generator[Member]:
        """Raises `ShardError`. Reading a member's `stream` may raise `OSError` or `tarfile.TarError`."""
        options: dict[str, Any] = {"tarinfo": _StrictTarInfo, "stream": True}  # With `stream`, no header is retained.
        try:
            with self.file.open("rb") as file, tarfile.open(fileobj=file, mode="r|*", **options) as archive:
                key = ""
                while header := archive.next():
                    *directories, name = header.name.split("/")
                    stem, _, extension = name.partition(".")
                    if header.isdir() or any(is_ignored(part) for part in (*directories, name) if part != "."):
                        extension = ""
                    key = "/".join((*directories, stem)) if extension else key
                    yield Member(
                        key, extension.lower(), header, archive.extractfile(header) if header.isfile() else None
                    )
        except (OSError, tarfile.TarError) as error:
            raise self.create_error(error) from error

    def create_error(self, error: Exception) -> ShardError:
        return ShardError(self.file, error if isinstance(error, OSError) else f"damaged or truncated archive ({error})")

    def iter_samples(self) -> Generator[Sample | Problem | None]:
        return (item for item, _ in self._iter_records())

    def read_dataset(self) -> Dataset:
        """Return all samples. Those of a local, uncompressed shard do not hold their images in memory."""
        samples, problems = [], []
        try:
            for item, header in self._iter_records():
                if isinstance(item, Sample):
                    if header and isinstance(self.file, Path) and self._is_uncompressed:
                        item = replace(item, image=_MemberImage(self.file, header.offset_data, header.size))
                    samples.append(item)
                elif item:
                    problems.append(item)
        except ShardError as error:
            if not samples:
                raise
            problems.append(error.problem)
        return Dataset(tuple(samples), tuple(problems))

    @cached_property
    def _is_uncompressed(self) -> bool:
        with suppress(OSError, tarfile.TarError), self.file.open("rb") as file, tarfile.open(fileobj=file, mode="r:"):
            return True
        return False

    def _iter_records(self) -> Iterator[tuple[Sample | Problem | None, tarfile.TarInfo | None]]:
        try:
            for key, members in groupby(self.iter_members(), lambda member: member.key):
                yield self._read_record(key.removeprefix("./"), members)
        except (OSError, tarfile.TarError) as error:
            raise self.create_error(error) from error

    def _read_record(
        self, key: str, members: Iterable[Member]
    ) -> tuple[Sample | Problem | None, tarfile.TarInfo | None]:
        name, image_column = f"{self.name}/{key}", (self.options.image_column or "").lower()
        images, texts, error_message = list[tuple[str, tarfile.TarInfo, bytes]](), dict[str, str](), None
        for _, extension, header, stream in members:
            is_image = extension == image_column if image_column else is_image_name(f".{extension}")
            if not (extension and (is_image or extension.rpartition(".")[2] in _TEXT_EXTENSIONS)):
                continue
            if not stream:
                error_message = f"{header.name} is a link; create the archive with the linked files in it"
            elif header.size > MAX_IMAGE_BYTES:
                error_message = f"{header.name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB"
            elif is_image:
                images.append((extension, header, stream.read()))
            else:
                texts[extension] = decode_text(stream.read())
        images = [image for image in images if "." not in image[0]] or images  # a.jpg, not its mask a.seg.png
        if len(images) > 1:
            error_message = (
                f"has several images ({', '.join(image[0] for image in images[:5])}). Choose one with "
                f"{format_parameter('image_column')}, or put tar://:: before the path of an archive of photos"
            )
        if error_message or not images:
            return Problem("unreadable-picture", name, error_message) if error_message else None, None
        (_, header, content), values = images[0], _parse_metadata(texts.pop("json", "")) | texts
        columns = [self.options.text_column] if self.options.text_column else ["txt", "caption", "text", "captions"]
        captions = (tuple(filter(None, extract_texts(values.get(column)))) for column in columns)
        fields = {
            column: str(value).strip() for column, value in values.items() if isinstance(value, str | int | float)
        }
        group = fields.get(self.options.group_column or "") or None
        sample = Sample(
            name, name, BytesImage(content), next(filter(None, captions), ()), None, group, fields, self.file
        )
        return sample, header


def _parse_metadata(text: str) -> dict[str, Any]:
    """A `json` member that is not an object has no fields."""
    with suppress(ValueError, RecursionError):
        if isinstance(metadata := json.loads(text), Mapping):
            return dict(metadata)
    return {}
