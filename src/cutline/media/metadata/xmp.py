"""Reading and editing an XMP packet in place, which preserves its other content and its namespace prefixes."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from copy import deepcopy

from lxml import etree

from cutline.media.text_files import extract_texts

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "cutline": "urn:cutline:xmp/1.0/",
}
DESCRIPTION, ALT_TEXT, TIFF_DESCRIPTION = "dc:description", "Iptc4xmpCore:AltTextAccessibility", "tiff:ImageDescription"
SUBJECT, HIERARCHY, TAGS = "dc:subject", "lr:hierarchicalSubject", "digiKam:TagsList"
CAPTION_PROPERTIES = (DESCRIPTION, ALT_TEXT, TIFF_DESCRIPTION)
PROVENANCE, REPLACED_DESCRIPTIONS = "cutline:Provenance", "cutline:ReplacedDescriptions"
_ARRAY_TYPES = {
    **dict.fromkeys((*CAPTION_PROPERTIES, "dc:title", "dc:rights"), "rdf:Alt"),
    **dict.fromkeys((SUBJECT, HIERARCHY, REPLACED_DESCRIPTIONS), "rdf:Bag"),
    **dict.fromkeys((TAGS, "dc:creator"), "rdf:Seq"),
}
_LANGUAGE_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}lang"
_FORBIDDEN_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffe\uffff]+")
_XML_DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>\n'
_EMPTY_PACKET = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}">
  <rdf:Description rdf:about=""/>
 </rdf:RDF>
</x:xmpmeta>""".encode()


class XmpPacket:
    """Properties are named with the prefixes in `NAMESPACES`. Content that is not XMP raises `ValueError`."""

    def __init__(self, content: bytes = b"") -> None:
        self._is_new = not content.strip()
        self._has_declaration = self._is_new or b"<?xml " in content[:9]
        parser = etree.XMLParser(resolve_entities=False)
        try:
            self._root = etree.fromstring(_EMPTY_PACKET if self._is_new else content, parser)
        except etree.XMLSyntaxError as error:
            raise ValueError(error.msg) from error
        rdf = next(self._root.iter(_expand_name("rdf:RDF")), None)
        if rdf is None or self._root.getroottree().docinfo.doctype:  # type: ignore[union-attr]
            raise ValueError("it has no rdf:RDF element" if rdf is None else "it has a document type")
        self._rdf = rdf

    def get_values(self, name: str) -> list[str]:
        """Return a property's text or its items, with the default language first."""
        return [value for block in self._blocks for value in _iter_values(block, name)]

    def get_member_values(self, name: str, member: str) -> list[str]:
        """Return the values of `member` in the structures of the property `name`. Non-face regions are skipped."""
        return [
            value
            for block in self._blocks
            for element in block.iterchildren(_expand_name(name))
            for node in element.iter("*")
            if set(_iter_values(node, "mwg-rs:Type")) <= {"Face"}
            for value in _iter_values(node, member)
        ]

    def put_values(self, name: str, texts: Iterable[str], is_list: bool = False) -> None:
        """Set a text property, in the default language if it is a language alternative, or append to a list."""
        for text in texts:
            if name not in _ARRAY_TYPES and not is_list:
                _append_child(self._ensure_first_block(), name).text = text
            elif _ARRAY_TYPES.get(name) != "rdf:Alt":
                _append_child(self._ensure_arrays(name)[0], "rdf:li").text = text
            else:
                for array in self._ensure_arrays(name):
                    for item in list(filter(_is_default_language, array.iterchildren("*"))):
                        array.remove(item)
                    item = _append_child(array, "rdf:li")
                    item.set(_LANGUAGE_ATTRIBUTE, "x-default")
                    item.text = text
                    array.insert(0, item)

    def get_translations(self, name: str) -> dict[str, str]:
        """Return the items of a language alternative by their lowercase `xml:lang`, except for the default one."""
        return {
            language: "".join(map(str, item.itertext())).strip() for language, item in self._list_translations(name)
        }

    def put_translations(self, name: str, texts: Mapping[str, str]) -> None:
        """Set the item of each language in `texts`. An empty text removes it."""
        for language, text in texts.items():
            for item_language, item in self._list_translations(name):
                if item_language == language.lower() and (array := item.getparent()) is not None:
                    array.remove(item)
            for array in self._ensure_arrays(name) if text else ():
                item = _append_child(array, "rdf:li")
                item.set(_LANGUAGE_ATTRIBUTE, language)
                item.text = text

    def _list_translations(self, name: str) -> list[tuple[str, etree._Element]]:
        return [
            (item.get(_LANGUAGE_ATTRIBUTE, "").lower(), item)
            for block in self._blocks
            for element in block.iterchildren(_expand_name(name))
            for item in element.iter(_expand_name("rdf:li"))
            if not _is_default_language(item)
        ]

    def append_texts(self, name: str, texts: Iterable[str]) -> None:
        """Add each text as a separate element, for a packet that is only read with `get_values`."""
        for text in texts:
            _append_child(self._ensure_first_block(), name).text = text

    def remove_property(self, name: str) -> None:
        for block in self._blocks:
            for element in list(block.iterchildren(_expand_name(name))):
                block.remove(element)
            block.attrib.pop(_expand_name(name), "")

    def remove_values(self, name: str, texts: Container[str]) -> int:
        """Remove the property's text or its list items if they are among `texts`, and return their number."""
        removed_count, tag = 0, _expand_name(name)
        for block in self._blocks:
            if block.get(tag, "").strip() in texts:
                removed_count += bool(block.attrib.pop(tag, ""))
            for element in list(block.iterchildren(tag)):
                for node in list(element.iter(_expand_name("rdf:li"))) or [element]:
                    if (node.text or "").strip() in texts and (parent := node.getparent()) is not None:
                        parent.remove(node)
                        removed_count += 1
        return removed_count

    def to_dict(self) -> dict[str, list[str]]:
        """Each property's texts and attribute values, by its qualified tag."""
        return {
            element.tag: [text for node in element.iter("*") for text in _get_node_texts(node)]
            for element in self._iter_properties()
        }

    def copy_missing_properties(self, other: XmpPacket, names: Iterable[str]) -> None:
        """Copy the `names` that this packet lacks from `other`. A name that ends with a colon selects a namespace."""
        requested_tags = set(map(_expand_name, names))
        existing_tags = {element.tag for element in self._iter_properties()}
        for element in other._iter_properties():
            if element.tag not in existing_tags and requested_tags & {element.tag, element.tag.partition("}")[0] + "}"}:
                existing_tags.add(element.tag)
                self._ensure_first_block().append(deepcopy(element))

    def __bytes__(self) -> bytes:
        if self._is_new:
            etree.cleanup_namespaces(self._ensure_first_block(), top_nsmap=NAMESPACES)
            etree.indent(self._root, " ")
        nodes = (*reversed(list(self._root.itersiblings(preceding=True))), self._root, *self._root.itersiblings())
        content = b"".join(etree.tostring(node, encoding="utf-8") + b"\n" for node in nodes)
        return _XML_DECLARATION * self._has_declaration + content

    @property
    def _blocks(self) -> Iterator[etree._Element]:
        return self._rdf.iterchildren("*")

    def _iter_properties(self) -> Iterator[etree._Element]:
        """Yield the properties, with those stored as attributes converted to elements."""
        for block in self._blocks:
            yield from block.iterchildren("*")
            for tag, value in block.items():
                element = etree.Element(tag, nsmap=NAMESPACES)
                element.text = str(value)
                etree.cleanup_namespaces(element)
                yield element

    def _ensure_first_block(self) -> etree._Element:
        if next(self._blocks, None) is None:
            _append_child(self._rdf, "rdf:Description").set(_expand_name("rdf:about"), "")
        return next(self._blocks)

    def _ensure_arrays(self, name: str) -> list[etree._Element]:
        """Return the property's array in each block that has it, or a new one. A plain text becomes an item."""
        tag, arrays = _expand_name(name), []
        for block in self._blocks:
            if tag in block.attrib:
                _append_child(block, name).text = block.get(tag)
                del block.attrib[tag]
        elements = [element for block in self._blocks for element in block.iterchildren(tag)]
        for element in elements or [_append_child(self._ensure_first_block(), name)]:
            if (array := element.find("*")) is None:
                text, element.text = (element.text or "").strip(), None
                array = _append_child(element, _ARRAY_TYPES.get(name, "rdf:Bag"))
                if text:
                    item = _append_child(array, "rdf:li")
                    item.text = text
                    if _LANGUAGE_ATTRIBUTE in element.attrib:
                        item.set(_LANGUAGE_ATTRIBUTE, element.attrib.pop(_LANGUAGE_ATTRIBUTE, ""))
            elif array.tag not in map(_expand_name, _ARRAY_TYPES.values()):
                raise ValueError(f"its {name} is neither a text nor a list")
            arrays.append(array)
        return arrays


def sanitize_xml_text(text: str) -> str:
    """Return `text` as it would be read back: trimmed, NFC-normalized, and without the characters that XML forbids."""
    return next(extract_texts(_FORBIDDEN_CHARACTERS.sub(" ", text)))


def _expand_name(name: str) -> str:
    prefix, _, local = name.partition(":")
    return f"{{{NAMESPACES[prefix]}}}{local}"


def _append_child(parent: etree._Element, name: str) -> etree._Element:
    prefix = name.partition(":")[0]
    is_declared = NAMESPACES[prefix] in parent.nsmap.values()
    return etree.SubElement(parent, _expand_name(name), nsmap=None if is_declared else {prefix: NAMESPACES[prefix]})


def _get_node_texts(node: etree._Element) -> Iterator[str]:
    return filter(None, (str(text).strip() for text in (node.text or "", *node.values())))


def _is_default_language(item: etree._Element) -> bool:
    return item.get(_LANGUAGE_ATTRIBUTE, "x-default").lower() == "x-default"


def _iter_values(node: etree._Element, name: str) -> Iterator[str]:
    tag = _expand_name(name)
    texts = [node.get(tag, "")]
    for element in node.iterchildren(tag):
        items = sorted(element.iter(_expand_name("rdf:li")), key=_is_default_language, reverse=True) or [element]
        texts += ("".join(map(str, item.itertext())) for item in items)
    return filter(None, map(str.strip, texts))
