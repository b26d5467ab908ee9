"""The XMP property `cutline:Provenance`, which identifies an unedited draft without `record.sqlite`."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

FORMAT_VERSION = 1


class Provenance(NamedTuple):
    settings: str
    """The digest of the model and the options that generated the draft."""
    confidence: float
    image_key: str
    """The image's content key, or a hash of its pixels if the property is embedded in it."""


class DraftText(str):
    """A description whose hash is listed in the provenance of its image's XMP."""

    __slots__ = ("provenance",)
    provenance: Provenance

    @classmethod
    def from_text(cls, text: str, provenance: Provenance) -> Self:
        draft = cls(text)
        draft.provenance = provenance
        return draft


def serialize_provenance(texts: Iterable[str], provenance: Provenance, hidden_texts: Iterable[str] = ()) -> str:
    """The property's value. It holds hashes, so a rejected draft cannot be read from the file.

    `hidden_texts` are the embedded descriptions that the image had when its sidecar got the draft.
    """
    hashes = {"texts": list(map(_hash_text, texts)), "hidden_texts": list(map(_hash_text, hidden_texts))}
    return json.dumps({"version": FORMAT_VERSION, **hashes, **provenance._asdict()})


def record_copied_texts(property_values: Sequence[str], copied_texts: Iterable[str]) -> list[str]:
    """Return the property's new value as a list, or [] if it needs no change.

    `copied_texts` are the variants of a human `dc:description` that replace the drafts in other fields of the file.
    """
    value = property_values[0] if property_values else serialize_provenance((), Provenance("", 0, ""))
    if property_values and not (_parse_provenance(value) or _parse_provenance(value, "copied_texts")):
        return []
    fields, hashes = json.loads(value), list(map(_hash_text, copied_texts))
    return [] if hashes == fields.get("copied_texts", []) else [json.dumps(fields | {"copied_texts": hashes})]


def select_new_texts(embedded_texts: Iterable[str], property_values: Iterable[str]) -> tuple[str, ...]:
    """The `embedded_texts` that the image did not have when `property_values` were written to its sidecar."""
    hidden_hashes = {text_hash for value in property_values for text_hash in _parse_provenance(value, "hidden_texts")}
    return tuple(text for text in embedded_texts if _hash_text(text) not in hidden_hashes)


def mark_drafts(texts: Iterable[str], property_values: Iterable[str], description: str = "") -> tuple[str, ...]:
    """Deduplicate `texts`, and convert those that `property_values` list to `DraftText`.

    Copies of a correction count as drafts once a user has edited their source, `description`, again.
    """
    by_hash: dict[str, Provenance] = {}
    for value in property_values:
        by_hash |= _parse_provenance(value)
        copies = _parse_provenance(value, "copied_texts") if description else {}
        if copies and _hash_text(description) not in by_hash | copies:
            by_hash |= copies
    return tuple(
        DraftText.from_text(text, provenance) if by_hash and (provenance := by_hash.get(_hash_text(text))) else text
        for text in dict.fromkeys(texts)
    )


def _parse_provenance(value: str, key: str = "texts") -> dict[str, Provenance]:
    """Return {} for a malformed value or a later version. The texts then count as human and are never replaced."""
    try:
        fields = json.loads(value)
        provenance = Provenance(str(fields["settings"]), float(fields["confidence"]), str(fields["image_key"]))
        return dict.fromkeys(fields[key], provenance) if fields["version"] == FORMAT_VERSION else {}
    except ValueError, LookupError, TypeError, OverflowError, RecursionError:
        return {}


def _hash_text(text: str) -> str:
    """Photo managers rewrite line breaks and Unicode normalization, which is not an edit."""
    normalized = " ".join(unicodedata.normalize("NFC", text).split())
    return hashlib.sha256(normalized.encode(errors="surrogatepass")).hexdigest()[:24]
