"""Captions in XMP sidecars, as Immich, Lightroom, darktable and digiKam read them."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from cutline.media.images import is_image_name, is_video_name
from cutline.media.metadata.boilerplate import is_boilerplate
from cutline.media.metadata.descriptions import (
    extract_descriptions,
    find_existing_sidecar,
    find_sidecars,
    read_embedded_texts,
    read_sidecar_packet,
    read_sidecar_texts,
)
from cutline.media.metadata.embedded import Metadata, read_metadata
from cutline.media.metadata.provenance import DraftText, Provenance, select_new_texts, serialize_provenance
from cutline.media.metadata.xmp import (
    CAPTION_PROPERTIES,
    DESCRIPTION,
    PROVENANCE,
    REPLACED_DESCRIPTIONS,
    SUBJECT,
    TAGS,
    XmpPacket,
)
from cutline.media.raw_pairs import is_raw
from cutline.outputs.fields import XmpValues
from cutline.outputs.file_destination import ImageFileGroup, WriteError, rewrite_atomically
from cutline.outputs.photo_metadata import PhotoMetadata
from cutline.outputs.xmp_tags import (
    KEYWORD_PROPERTIES,
    get_corrected_provenance,
    get_corrected_values,
    get_missing_values,
    get_new_translations,
    get_new_values,
    get_rejected_values,
)

# User-entered properties. Develop settings are not copied, because an editor would apply them to an export again.
_CATALOG_PROPERTIES = (
    *("dc:", "photoshop:", "xmpRights:", "Iptc4xmpCore:", "Iptc4xmpExt:", "lr:", "mwg-rs:", "MP:"),
    *("xmp:Rating", "xmp:Label", TAGS, "digiKam:ColorLabel", "digiKam:PickLabel", PROVENANCE),
)
# If a sidecar has a date, Immich discards the image's dates and time zone.
_DATE_PROPERTIES = ("photoshop:DateCreated", "dc:date")


class XmpSidecars(PhotoMetadata):
    """Writes to every sidecar of an image, because programs differ in which one they read."""

    def _open_files(self, group: ImageFileGroup) -> list[Sidecar]:
        return select_sidecars(group)


class Sidecar:
    """A `MetadataFile` for the XMP sidecar of `images`. It need not exist yet."""

    def __init__(self, path: Path, images: list[Path]) -> None:
        self.path, self._images = path, images

    @cached_property
    def packet(self) -> XmpPacket:
        return read_sidecar_packet(self.path) if find_existing_sidecar(self.path) else XmpPacket()

    @cached_property
    def texts(self) -> tuple[str, ...]:
        sidecar_texts = read_sidecar_texts(self.packet, self._images)
        if not all(isinstance(text, DraftText) for text in sidecar_texts):
            return sidecar_texts
        # A draft must not hide a description that a user has since written into the image.
        property_values = self.packet.get_values(PROVENANCE) if sidecar_texts else ()
        return (*sidecar_texts, *select_new_texts(self._embedded_texts, property_values))

    @cached_property
    def _embedded_texts(self) -> list[str]:
        return [text for image in self._images for text in read_embedded_texts(image)]

    @property
    def has_description(self) -> bool:
        return bool(extract_descriptions(Metadata(self.packet)))

    def write(self, variants: tuple[str, ...], fields: XmpValues, provenance: Provenance | None) -> None:
        packet, keywords = self.packet, fields.values.get(SUBJECT, ())
        # Some programs ignore embedded properties if there is a sidecar, so they are copied into it.
        if not find_existing_sidecar(self.path):
            _copy_embedded_properties(packet, self._images, _CATALOG_PROPERTIES)
        elif keywords and not any(map(packet.get_values, KEYWORD_PROPERTIES)):
            _copy_embedded_properties(packet, self._images, KEYWORD_PROPERTIES)
        removed_count = sum(packet.remove_values(name, texts) for name, texts in get_rejected_values(fields).items())
        values = get_new_values(packet.get_values, variants, keywords) | get_missing_values(packet.get_values, fields)
        translations = self._get_new_translations(variants, fields.language, provenance is None)
        if variants:
            packet.remove_property(PROVENANCE)
            values[PROVENANCE] = (
                [serialize_provenance(variants, provenance, self._embedded_texts)] if provenance else []
            )
            old_texts = dict.fromkeys(text for name in CAPTION_PROPERTIES for text in packet.get_values(name)[:1])
            values[REPLACED_DESCRIPTIONS] = [text for text in old_texts if is_boilerplate(text, Metadata(packet))]
        if values or removed_count:
            self._save(
                values, translations, [name for name, value in fields.values.items() if isinstance(value, tuple)]
            )

    def replace_drafts(self, drafts: Collection[str], variants: tuple[str, ...]) -> None:
        values = get_corrected_values(self.packet.get_values, drafts, variants)
        translations = self._get_new_translations(variants, None, True)
        if values and (provenance := get_corrected_provenance(self.packet.get_values, variants)):
            self.packet.remove_property(PROVENANCE)
            values[PROVENANCE] = provenance
        if values:
            self._save(values, translations)

    def _get_new_translations(
        self, variants: tuple[str, ...], language: str | None, is_human: bool
    ) -> dict[str, dict[str, str]]:
        return get_new_translations(self.packet.get_values, self.packet.get_translations, variants, language, is_human)

    def _save(
        self,
        values: dict[str, list[str]],
        translations: dict[str, dict[str, str]],
        list_properties: Collection[str] = (),
    ) -> None:
        for name, texts in values.items():
            self.packet.put_values(name, texts, name in list_properties)
        for name, texts_by_language in translations.items():
            self.packet.put_translations(name, texts_by_language)
        with rewrite_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(bytes(self.packet))


def select_sidecars(group: ImageFileGroup, require_short_name: bool = False) -> list[Sidecar]:
    """Select the sidecars to write. A RAW file has priority for the short name `a.xmp`.

    With `require_short_name`, a RAW file gets `a.xmp` even if it has `a.NEF.xmp`.
    """
    short_path = group.files[0].with_suffix(".xmp")
    short_path = find_existing_sidecar(short_path) or short_path
    has_raw, has_raw_conflict = is_raw(group.files[-1].name), any(map(is_raw, group.stem_conflicts))
    # An image has priority over a video, as a RAW file has over an image.
    is_outranked = has_raw_conflict or (is_video_name(group.names[0]) and any(map(is_image_name, group.stem_conflicts)))
    is_short_ambiguous = has_raw_conflict if has_raw else bool(group.stem_conflicts)
    sidecars: dict[Path, list[Path]] = {}
    for image in reversed(group.files):  # RAW first, because the JPEG can use its sidecar.
        candidates = find_sidecars(image, ".xmp")
        if require_short_name and is_raw(image.name):
            candidates = list(dict.fromkeys((*candidates, short_path)))
        if is_short_ambiguous:
            if candidates == [short_path] and (has_raw or not is_outranked):
                conflicts = ", ".join(group.stem_conflicts)
                raise WriteError(
                    "shared", f"shares {short_path.name} with {conflicts}; rename it after one, extension included"
                )
            candidates = [file for file in candidates if file != short_path]
        if not candidates:
            # A shared sidecar would give the JPEG the RAW file's rating, location and keywords, and the reverse.
            can_share = not is_short_ambiguous and (
                is_raw(image.name) or _has_same_fields(image, sidecars.get(short_path))
            )
            candidates = [short_path if can_share else image.with_name(f"{image.name}.xmp")]
        for file in candidates:
            sidecars.setdefault(file, []).append(image)
    paths = sorted(sidecars, key=lambda path: (group.files[0] not in sidecars[path], path == short_path))
    return [Sidecar(path, sidecars[path]) for path in paths]


def _has_same_fields(image: Path, raw_files: list[Path] | None) -> bool:
    return raw_files is not None and _get_fields([image]) == _get_fields(raw_files)


def _get_fields(images: list[Path]) -> dict[str, list[str]]:
    packet = XmpPacket()
    _copy_embedded_properties(packet, images, _CATALOG_PROPERTIES)
    for name in (*CAPTION_PROPERTIES, PROVENANCE):
        packet.remove_property(name)
    return packet.to_dict()


def _copy_embedded_properties(packet: XmpPacket, images: list[Path], names: Sequence[str]) -> None:
    for image in images:
        metadata = read_metadata(image)
        texts = extract_descriptions(metadata, image)
        for name in _DATE_PROPERTIES if texts else (*_DATE_PROPERTIES, *CAPTION_PROPERTIES):
            metadata.packet.remove_property(name)
        if not extract_descriptions(Metadata(metadata.packet)):
            metadata.packet.put_values(DESCRIPTION, texts[:1])
        packet.copy_missing_properties(metadata.packet, names)
