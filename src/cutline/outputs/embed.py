"""Embeds captions in image files with exiftool. Lightroom reads them from there for JPEG, TIFF and DNG."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from cutline.errors import format_parameter
from cutline.media.images import is_video_name
from cutline.media.metadata.boilerplate import PROGRAM_DATA, is_boilerplate, is_settings_list
from cutline.media.metadata.descriptions import extract_descriptions, find_sidecars, read_sidecar_packet
from cutline.media.metadata.embedded import Metadata
from cutline.media.metadata.exiftool import ExifTool
from cutline.media.metadata.provenance import Provenance, serialize_provenance
from cutline.media.metadata.xmp import (
    ALT_TEXT,
    CAPTION_PROPERTIES,
    DESCRIPTION,
    HIERARCHY,
    PROVENANCE,
    SUBJECT,
    TAGS,
    TIFF_DESCRIPTION,
    XmpPacket,
    sanitize_xml_text,
)
from cutline.media.raw_pairs import is_raw
from cutline.outputs.fields import XmpValues
from cutline.outputs.file_destination import ImageFileGroup, WriteError, rewrite_atomically
from cutline.outputs.photo_metadata import MetadataFile, PhotoMetadata
from cutline.outputs.sidecar import Sidecar, select_sidecars
from cutline.outputs.xmp_tags import (
    get_corrected_provenance,
    get_corrected_values,
    get_missing_values,
    get_new_translations,
    get_new_values,
    get_rejected_values,
    select_new_keywords,
)

_TEXT_TAGS = {
    DESCRIPTION: "XMP-dc:Description",
    TIFF_DESCRIPTION: "XMP-tiff:ImageDescription",
    ALT_TEXT: "XMP-iptcCore:AltTextAccessibility",
}
_LIST_TAGS = {SUBJECT: "XMP-dc:Subject", HIERARCHY: "XMP-lr:HierarchicalSubject", TAGS: "XMP-digiKam:TagsList"}
_CAMERA_TAGS = {"tiff:Make": "IFD0:Make", "tiff:Model": "IFD0:Model"}
_XMP_TAGS = _TEXT_TAGS | _LIST_TAGS | _CAMERA_TAGS | {PROVENANCE: "XMP-cutline:Provenance"}
_EXIF, _IPTC, _PNG = "IFD0:ImageDescription", "IPTC:Caption-Abstract", "PNG:Description"
_TAGS_TO_READ = (
    *(f"{tag}*" for tag in _XMP_TAGS.values()),
    *(_EXIF, _IPTC, _PNG, "IPTC:Keywords", "IPTC:CodedCharacterSet", "IPTCDigest", "CurrentIPTCDigest"),
    *("FileType", "FileTypeExtension", "Error"),
)
_WRITABLE_FILE_TYPES = ("JPEG", "MPO", "TIFF", "DNG", "PNG", "APNG", "WEBP", "GIF", "HEIC", "HEIF", "AVIF", "JP2")


class EmbeddedMetadata(PhotoMetadata):
    """`__enter__` raises `CutlineError` if exiftool is not installed."""

    def __enter__(self) -> Self:
        self._tool  # noqa: B018
        return self

    def __exit__(self, *_: object) -> None:
        if "_tool" in vars(self):
            self._tool.close()

    @cached_property
    def _tool(self) -> ExifTool:
        return ExifTool()

    def _check_image(self, image: Path) -> None:
        super()._check_image(image)
        if _is_proprietary_raw(image):
            raise _create_write_error("raw", "a camera's RAW file is never modified")

    def _open_files(self, group: ImageFileGroup) -> Sequence[MetadataFile]:
        if is_video_name(group.names[0]):  # Rewriting a video would copy all of it, and could damage it.
            return select_sidecars(group)
        images = [file for file in group.files if file.name in group.requested_names and not _is_proprietary_raw(file)]
        return [*(_ImageFile(image, self._tool) for image in images), *self._select_sidecars(group)]

    def _select_sidecars(self, group: ImageFileGroup) -> list[Sidecar]:
        """Select sidecars with a description, since photo managers differ on whether it overrides the embedded one."""
        paths = {path for image in group.files for path in find_sidecars(image, ".xmp")}
        paths = {path for path in paths if any(map(read_sidecar_packet(path).get_values, CAPTION_PROPERTIES))}
        return [sidecar for sidecar in select_sidecars(group) if sidecar.path in paths] if paths else []


class LightroomMetadata(EmbeddedMetadata):
    """Writes `a.xmp` for proprietary RAW files and embeds in all others. Only embedding requires exiftool."""

    def __enter__(self) -> Self:
        return self

    def _check_image(self, image: Path) -> None:
        PhotoMetadata._check_image(self, image)

    def _select_sidecars(self, group: ImageFileGroup) -> list[Sidecar]:
        if any(map(_is_proprietary_raw, group.files)):
            return select_sidecars(group, require_short_name=True)
        return super()._select_sidecars(group)


class _ImageFile:
    """A `MetadataFile` that exiftool both reads and writes, so it replaces no text that was not read."""

    def __init__(self, path: Path, tool: ExifTool) -> None:
        self.path, self._tool = path, tool

    @cached_property
    def texts(self) -> tuple[str, ...]:
        return extract_descriptions(self._tags.metadata, self.path)

    @property
    def has_description(self) -> bool:
        return bool(self.texts)

    def write(self, variants: tuple[str, ...], fields: XmpValues, provenance: Provenance | None) -> None:
        changes = [
            *self._tags.remove_keywords(get_rejected_values(fields).get(SUBJECT, ())),
            *self._tags.build_caption_changes(variants, fields.values.get(SUBJECT, ())),
            *self._tags.build_translation_changes(variants, fields.language, provenance is None),
            *self._get_field_changes(fields),
        ]
        if variants:
            value = serialize_provenance(variants, provenance) if provenance else ""
            changes.append((f"{_XMP_TAGS[PROVENANCE]}=", value))
            old_texts = dict.fromkeys(
                sanitize_xml_text(self._tags.get_first(tag)) for tag in (_EXIF, _IPTC, _PNG, *_TEXT_TAGS.values())
            )
            boilerplate = (text for text in old_texts if text and is_boilerplate(text, self._tags.metadata, self.path))
            changes += (("XMP-cutline:ReplacedDescriptions+=", text) for text in boilerplate)
        self._save(changes, variants)

    def _get_field_changes(self, fields: XmpValues) -> Iterator[tuple[str, str]]:
        tags = {name: _get_exiftool_tag(name) for name in (*fields.values, *fields.rejected_texts) if name != SUBJECT}
        existing = _Tags(self._tool.read_tags(self.path, list(tags.values())) if tags else {})
        for name, rejected_texts in get_rejected_values(fields).items():
            yield from existing.remove_values(tags[name], rejected_texts) if name in tags else ()
        for name, texts in get_missing_values(lambda name: existing.get(tags[name], []), fields).items():
            operator = "+=" if isinstance(fields.values[name], tuple) else "="
            yield from ((tags[name] + operator, text) for text in texts)

    def replace_drafts(self, drafts: Collection[str], variants: tuple[str, ...]) -> None:
        tags = [tag for tag in (_EXIF, _IPTC, _PNG) if sanitize_xml_text(self._tags.get_first(tag)) in drafts]
        values = get_corrected_values(self._tags.get_xmp_values, drafts, variants)
        if changes := list(self._tags.build_changes(values, dict.fromkeys(tags, variants[0]))):
            changes += self._tags.build_translation_changes(variants, None, True)
            provenance = get_corrected_provenance(self._tags.get_xmp_values, variants)
            self._save([*changes, *((f"{_XMP_TAGS[PROVENANCE]}=", value) for value in provenance)])

    @cached_property
    def _tags(self) -> _Tags:
        tags = _Tags(self._tool.read_tags(self.path, _TAGS_TO_READ))
        file_type = tags.get_first("File:FileType").removeprefix("Extended ").partition(" ")[0]
        if file_type not in _WRITABLE_FILE_TYPES:
            raise _create_write_error("format", f"a caption cannot be embedded in a {file_type} file")
        text = tags.metadata.exif_description
        is_program_data = PROGRAM_DATA.fullmatch(text) or (file_type == "TIFF" and is_settings_list(text))
        if is_program_data and is_boilerplate(text, tags.metadata):
            raise _create_write_error("format", "its description holds data that a program needs")
        return tags

    def _save(self, changes: Sequence[tuple[str, str]], expected_texts: tuple[str, ...] = ()) -> None:
        if not changes:
            return
        suffix = "." + self._tags.get_first("File:FileTypeExtension").lower()
        with rewrite_atomically(self.path) as temporary_path:
            self._tool.delete_on_kill(temporary_path)
            status = self.path.stat()
            with self._tool.create_modified_copy(self.path, suffix, changes) as copy:
                # Where exiftool cannot write a tag, it only warns.
                if expected_texts and _ImageFile(copy, self._tool).texts != expected_texts:
                    raise _create_write_error("format", "exiftool cannot write all of its descriptions")
                shutil.copyfile(copy, temporary_path)
            # The modification time is the only date of an image without EXIF.
            os.utime(temporary_path, ns=(status.st_atime_ns, status.st_mtime_ns))


class _Tags(dict[str, list[str]]):
    def get_first(self, tag: str) -> str:
        return self.get(tag, [""])[0]

    def get_xmp_values(self, name: str) -> list[str]:
        """The default language's values, followed by the translations."""
        return [*self.get(_XMP_TAGS[name], []), *self.get_translations(name).values()]

    def get_translations(self, name: str) -> dict[str, str]:
        """Return the texts by lowercase language code. exiftool names them as in `Description-de`."""
        prefix = f"{_XMP_TAGS[name]}-"
        return {tag.removeprefix(prefix).lower(): texts[0] for tag, texts in self.items() if tag.startswith(prefix)}

    def build_translation_changes(
        self, variants: tuple[str, ...], language: str | None, is_human: bool
    ) -> list[tuple[str, str]]:
        translations = get_new_translations(self.get_xmp_values, self.get_translations, variants, language, is_human)
        return [
            (f"{_TEXT_TAGS[name]}-{code}=", text)
            for name, texts in translations.items()
            if name != TIFF_DESCRIPTION or self.get_xmp_values(name)
            for code, text in texts.items()
        ]

    @cached_property
    def metadata(self) -> Metadata:
        packet = XmpPacket()
        for name in (*_TEXT_TAGS, *_CAMERA_TAGS, PROVENANCE):
            packet.append_texts(name, map(sanitize_xml_text, self.get_xmp_values(name)))
        descriptions = [sanitize_xml_text(self.get_first(tag)) for tag in (_IPTC, _PNG)]
        return Metadata(packet, descriptions, sanitize_xml_text(self.get_first(_EXIF)))

    def remove_values(self, tag: str, texts: Collection[str]) -> list[tuple[str, str]]:
        """Remove `texts` from `tag`, and return the exiftool assignments that do the same to the file."""
        values = self.get(tag, [])
        self[tag] = [value for value in values if value not in texts]
        return [(f"{tag}-=", value) for value in values if value in texts]

    def remove_keywords(self, keywords: Collection[str]) -> list[tuple[str, str]]:
        tags = (*_LIST_TAGS.values(), "IPTC:Keywords")
        return [change for tag in tags for change in self.remove_values(tag, keywords)]

    def build_caption_changes(self, variants: tuple[str, ...], keywords: Sequence[str]) -> Iterator[tuple[str, str]]:
        xmp_keywords, iptc_keywords = self.get_xmp_values(SUBJECT), self.get("IPTC:Keywords", [])
        # XMP's keywords hide IPTC's from Lightroom, so a new list begins with those.
        if not xmp_keywords and select_new_keywords(keywords, iptc_keywords):
            keywords = [*iptc_keywords, *keywords]
        values = get_new_values(self.get_xmp_values, variants, keywords)
        # Immich would prefer a new tiff:ImageDescription to the dc:description of a later sidecar.
        if not self.get_xmp_values(TIFF_DESCRIPTION):
            values.pop(TIFF_DESCRIPTION, None)
        tags = [_IPTC, *(tag for tag in (_EXIF, _PNG) if tag in self)]
        return self.build_changes(values, dict.fromkeys(tags, variants[0]) if variants else {})

    def build_changes(self, values: dict[str, list[str]], descriptions: dict[str, str]) -> Iterator[tuple[str, str]]:
        """exiftool assignments for `values` by XMP property, and for `descriptions` by EXIF, IPTC or PNG tag."""
        for name, texts in values.items():
            # Without the x-default suffix, exiftool would delete the other languages.
            assignment = f"{_TEXT_TAGS[name]}-x-default=" if name in _TEXT_TAGS else f"{_LIST_TAGS[name]}+="
            yield from ((assignment, text) for text in texts)
        yield from ((f"{tag}=", text) for tag, text in descriptions.items() if tag != _IPTC)
        if (values or descriptions) and (digest := self.get_first("File:CurrentIPTCDigest")):
            if text := descriptions.get(_IPTC):  # With no IPTC caption, readers take the XMP one.
                yield f"{_IPTC}=", text if self._fits_iptc(text, 2000) else ""
            words = select_new_keywords(values.get(SUBJECT, []), self.get("IPTC:Keywords", []))
            yield from (("IPTC:Keywords+=", word) for word in words if self._fits_iptc(word, 64))
            if self.get_first("Photoshop:IPTCDigest") == digest:  # A stale one tells readers to prefer IPTC to XMP.
                yield "Photoshop:IPTCDigest=", "new"

    def _fits_iptc(self, text: str, limit: int) -> bool:
        encoding = "utf-8" if self.get_first("IPTC:CodedCharacterSet") == "UTF8" else "cp1252"
        content = text.encode(encoding, errors="replace")
        return len(content) <= limit and content.decode(encoding) == text


def _get_exiftool_tag(xmp_property: str) -> str:
    """exiftool writes only the properties that it knows, so one in Cutline's namespace must be in its config."""
    prefix, _, name = xmp_property.partition(":")
    return f"XMP-{prefix.replace('Iptc4xmp', 'iptc')}:{name[0].upper()}{name[1:]}"


def _is_proprietary_raw(image: Path) -> bool:
    return is_raw(image.name) and image.suffix.lower() != ".dng"


def _create_write_error(kind: str, reason: str) -> WriteError:
    return WriteError(kind, f"{reason}; use {format_parameter('write', 'xmp')}")
