"""The descriptive fields of a photo's metadata, such as its title, place, keywords and people."""

import re
from collections.abc import Iterable

from cutline.media.metadata.xmp import SUBJECT, XmpPacket, sanitize_xml_text

_TEXT_PROPERTIES = {
    "Title": "dc:title",
    "Headline": "photoshop:Headline",
    "Copyright": "dc:rights",
    "Credit": "photoshop:Credit",
    "Source": "photoshop:Source",
    "Event": "Iptc4xmpExt:Event",
}
_LOCATION_PROPERTIES = {
    "Location": ("Iptc4xmpCore:Location", "Iptc4xmpExt:Sublocation"),
    "City": ("photoshop:City", "Iptc4xmpExt:City"),
    "State": ("photoshop:State", "Iptc4xmpExt:ProvinceState"),
    "Country": ("photoshop:Country", "Iptc4xmpExt:CountryName"),
}
_DATE_PROPERTIES = ("exif:DateTimeOriginal", "photoshop:DateCreated", "xmp:CreateDate")
_DATE_PATTERN = re.compile(r"(?!0000)\d{4}(?:[-:](?!00)\d\d){0,2}")  # Zeros mark unknown parts.
XMP_FIELDS = (*_TEXT_PROPERTIES, *_LOCATION_PROPERTIES, "Creator", "Keywords", "People", "Date", "Year")


def merge_xmp_fields(packets: Iterable[XmpPacket]) -> dict[str, str]:
    """Return each of `XMP_FIELDS` from the first packet that has it, or empty."""
    layers = [_extract_fields(packet) for packet in packets if packet.to_dict()]
    return {name: next((" ".join(layer[name].split()) for layer in layers if layer[name]), "") for name in XMP_FIELDS}


def _extract_fields(packet: XmpPacket) -> dict[str, str]:
    texts = {name: packet.get_values(tag) for name, tag in _TEXT_PROPERTIES.items()}
    for name, (tag, member) in _LOCATION_PROPERTIES.items():
        locations = (packet.get_member_values(f"Iptc4xmpExt:Location{kind}", member) for kind in ("Shown", "Created"))
        texts[name] = packet.get_values(tag) or next(filter(None, locations), [])
    dates = (_DATE_PATTERN.match(value) for tag in _DATE_PROPERTIES for value in packet.get_values(tag))
    texts["Date"] = [date[0].replace(":", "-") for date in dates if date]
    texts["Year"] = [date[:4] for date in texts["Date"]]
    faces = packet.get_member_values("mwg-rs:Regions", "mwg-rs:Name")
    faces += packet.get_member_values("MP:RegionInfo", "MPReg:PersonDisplayName")
    list_fields = {
        "Creator": packet.get_values("dc:creator"),
        "Keywords": packet.get_values(SUBJECT),
        "People": faces + packet.get_values("Iptc4xmpExt:PersonInImage"),
    }
    first_values = {name: next(iter(values), "") for name, values in texts.items()}
    return first_values | {name: ", ".join(_deduplicate_values(values)) for name, values in list_fields.items()}


def _deduplicate_values(values: Iterable[str]) -> Iterable[str]:
    """Keep the first spelling of values that differ only in case."""
    spellings: dict[str, str] = {}
    for value in filter(None, map(sanitize_xml_text, values)):
        spellings.setdefault(value.casefold(), value)
    return spellings.values()
