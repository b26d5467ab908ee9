"""Maps a caption and its fields to XMP property values, for both sidecars and embedded metadata."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from cutline.media.metadata.provenance import DraftText, mark_drafts, record_copied_texts
from cutline.media.metadata.xmp import (
    ALT_TEXT,
    CAPTION_PROPERTIES,
    DESCRIPTION,
    HIERARCHY,
    PROVENANCE,
    SUBJECT,
    TAGS,
    sanitize_xml_text,
)
from cutline.outputs.fields import XmpValues

MAX_ALT_TEXT_LENGTH = 250
KEYWORD_PROPERTIES = (SUBJECT, HIERARCHY, TAGS)


def get_caption_variants(caption: str) -> tuple[str, ...]:
    """Return the description, followed by a truncated alt text if it exceeds `MAX_ALT_TEXT_LENGTH`."""
    text = sanitize_xml_text(caption)
    if len(text) <= MAX_ALT_TEXT_LENGTH:
        return (text,) if text else ()
    # Text without spaces is cut at CJK punctuation, or else at the limit.
    match = re.match(r"(.+)[\s、。\uff0c]", text[: MAX_ALT_TEXT_LENGTH + 1], re.DOTALL)
    return text, (match and re.sub(r"[\s,;:]+$", "", match[1])) or text[:MAX_ALT_TEXT_LENGTH]


def get_new_values(
    get_values: Callable[[str], list[str]], variants: Sequence[str], keywords: Sequence[str]
) -> dict[str, list[str]]:
    """Return the text to set or the items to append for each property. `get_values` reads existing values."""
    values = {name: [variants[-1 if name == ALT_TEXT else 0]] for name in CAPTION_PROPERTIES} if variants else {}
    leaves = [re.split(r"[|/]", path)[-1] for path in get_values(HIERARCHY) + get_values(TAGS)]
    if new_keywords := select_new_keywords(keywords, get_values(SUBJECT)):
        values[SUBJECT] = new_keywords
        # Immich reads only these two lists, so an image with neither gets one.
        values |= {name: select_new_keywords(new_keywords, leaves) for name in (HIERARCHY, TAGS) if get_values(name)}
        if not leaves:
            values[HIERARCHY] = get_values(SUBJECT) + new_keywords
    return values


def get_missing_values(get_values: Callable[[str], list[str]], fields: XmpValues) -> dict[str, list[str]]:
    """Like `get_new_values`, for the fields other than keywords. An existing value is never replaced."""
    values = {
        name: select_new_keywords(value if isinstance(value, tuple) else [value], get_values(name))
        for name, value in fields.values.items()
        if name != SUBJECT and (isinstance(value, tuple) or not get_values(name))
    }
    return {name: texts for name, texts in values.items() if texts}


def get_rejected_values(fields: XmpValues) -> dict[str, set[str]]:
    """Return the texts to remove from each property. A keyword is removed from each list that it may be added to."""
    return {
        name: set(map(sanitize_xml_text, texts))
        for field_property, texts in fields.rejected_texts.items()
        for name in (KEYWORD_PROPERTIES if field_property == SUBJECT else [field_property])
    }


def get_corrected_values(
    get_values: Callable[[str], list[str]], drafts: Collection[str], variants: Sequence[str]
) -> dict[str, list[str]]:
    """Like `get_new_values`, for only the properties whose default language holds one of `drafts`."""
    values = get_new_values(get_values, variants, ())
    return {
        name: texts
        for name, texts in values.items()
        if any(sanitize_xml_text(text) in drafts for text in get_values(name)[:1])
    }


def get_new_translations(
    get_values: Callable[[str], list[str]],
    get_translations: Callable[[str], Mapping[str, str]],
    variants: Sequence[str],
    language: str | None,
    is_human: bool,
) -> dict[str, dict[str, str]]:
    """Return the text to set for each property and `xml:lang`. An empty text removes its item.

    XMP has a text in a known language twice: as `x-default` and under its code. An earlier draft's copy is removed,
    or replaced if `variants` correct it. A translation that a user wrote is never changed.
    """
    changes = {}
    for name, (text,) in get_new_values(lambda _: [], variants, ()).items():
        old_texts = get_translations(name)
        drafts = [t for t in mark_drafts(old_texts.values(), get_values(PROVENANCE)) if isinstance(t, DraftText)]
        replacement = text if is_human and not language else ""
        changes[name] = {code: replacement for code, old_text in old_texts.items() if old_text in drafts}
        if language and old_texts.get(language.lower()) in (None, *drafts, *get_values(name)[:1]):
            changes[name].pop(language.lower(), None)
            changes[name][language] = text
    return {name: texts for name, texts in changes.items() if texts}


def get_corrected_provenance(get_values: Callable[[str], list[str]], variants: Sequence[str]) -> list[str]:
    """Return `cutline:Provenance` for a file whose drafts are replaced with `variants`, or [] if it is unchanged."""
    is_source = [*map(sanitize_xml_text, get_values(DESCRIPTION)[:1])] == [variants[0]]
    return record_copied_texts(get_values(PROVENANCE), variants if is_source else ())


def select_new_keywords(keywords: Sequence[str], existing_keywords: Sequence[str]) -> list[str]:
    """Return the keywords that are not in `existing_keywords`, deduplicated case-insensitively."""
    seen, new_keywords = {"", *(sanitize_xml_text(keyword).casefold() for keyword in existing_keywords)}, []
    for keyword in map(sanitize_xml_text, keywords):
        if keyword.casefold() not in seen:
            seen.add(keyword.casefold())
            new_keywords.append(keyword)
    return new_keywords
