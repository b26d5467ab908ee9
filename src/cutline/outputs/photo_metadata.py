"""The base class of XMP destinations, which write one caption to several properties and files."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol, cast

from cutline.datasets.sample import Sample
from cutline.media.metadata.provenance import DraftText, Provenance
from cutline.outputs.destination import WriteTarget
from cutline.outputs.fields import XmpValues
from cutline.outputs.file_destination import FileDestination, ImageFileGroup, WriteError, check_writable
from cutline.outputs.xmp_tags import get_caption_variants


class MetadataFile(Protocol):
    """A sidecar or an image file. An instance reads the file at most once."""

    path: Path

    @property
    def texts(self) -> tuple[str, ...]:
        """The descriptions that writing a caption would replace or hide."""

    @property
    def has_description(self) -> bool:
        """Whether the file itself holds one of `texts`."""

    def write(self, variants: tuple[str, ...], fields: XmpValues, provenance: Provenance | None) -> None: ...

    def replace_drafts(self, drafts: Collection[str], variants: tuple[str, ...]) -> None: ...


class PhotoMetadata(FileDestination):
    def get_stored_variants(self, caption: str) -> tuple[str, ...]:
        return get_caption_variants(caption)

    def replace_drafts(self, target: WriteTarget, drafts: Collection[str], correction: str) -> None:
        with self._report_errors(target.sample):
            files = self._open_files(cast(ImageFileGroup, target.location))
            if _merge_texts(files) != target.texts:
                raise WriteError("changed", "its caption was changed during the run and was not overwritten")
            files = [file for file in files if file.has_description and any(text in drafts for text in file.texts)]
            check_writable([file.path for file in files])
            for file in files:
                file.replace_drafts(drafts, self.get_stored_variants(correction))

    @abstractmethod
    def _open_files(self, group: ImageFileGroup) -> Sequence[MetadataFile]:
        """The files that receive the caption. Drafts are recorded under the first."""

    def _create_target(self, sample: Sample, group: ImageFileGroup) -> WriteTarget:
        files = self._open_files(group)
        text_file = next((file.path for file in files if file.has_description), None)
        is_complete = all(file.has_description for file in files)
        return WriteTarget(sample, files[0].path, _merge_texts(files), group, text_file, is_complete)

    def _get_output_files(self, group: ImageFileGroup) -> list[Path]:
        return [file.path for file in self._open_files(group)]

    def _read_texts(self, group: ImageFileGroup, files: list[Path]) -> tuple[str, ...]:
        return _merge_texts(self._open_files(group))

    def _write_caption(
        self,
        group: ImageFileGroup,
        files: list[Path],
        variants: tuple[str, ...],
        fields: XmpValues,
        provenance: Provenance | None,
    ) -> None:
        for file in self._open_files(group):
            file.write(variants, fields, provenance)


def _merge_texts(files: Sequence[MetadataFile]) -> tuple[str, ...]:
    """A photo manager may copy a draft to another file without its provenance."""
    texts = [text for file in files for text in file.texts]
    drafts: dict[str, str] = {text: text for text in texts if isinstance(text, DraftText)}
    return tuple(drafts.get(text, text) for text in dict.fromkeys(texts))
