"""XMP: the properties that a crop keeps, read from a packet and written to a new one."""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

Properties = dict[str, Element]  # by names such as "dc:rights"

_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xml": "http://www.w3.org/XML/1998/namespace",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "plus": "http://ns.useplus.org/ldf/xmp/1.0/",
    "cc": "http://creativecommons.org/ns#",
    "fastcrop": "urn:fastcrop:1/",
}
_PREFIXES = {address: prefix for prefix, address in _NAMESPACES.items()}
# The fields of structures are listed too: at any depth, what is not here is dropped.
_KEPT = re.compile(
    r"""(xmpRights|plus|cc):\w+ | xml:lang | rdf:(Alt|Bag|Seq|li|Description|value|parseType|resource)
    | dc:(creator|contributor|publisher|rights|source|title|description|subject|identifier|date)
    | xmp:(CreateDate|Rating|Label)
    | photoshop:(Credit|Source|AuthorsPosition|Headline|CaptionWriter|Instructions|DateCreated
        |TransmissionReference|Category|SupplementalCategories|Urgency)
    | tiff:(Artist|Copyright|ImageDescription|Make|Model) | exif:(UserComment|DateTimeOriginal)
    | Iptc4xmpCore:(CreatorContactInfo|Ci\w+|AltTextAccessibility|ExtDescrAccessibility|IntellectualGenre
        |Scene|SubjectCode)
    | Iptc4xmpExt:(DigitalSourceType|Event|PersonInImage|OrganisationInImageName|ArtworkOrObject|AO\w+
        |AI\w+|RegistryId|RegItemId|RegOrgId|Headline|Creator|Contributor|Name|Role)""",
    re.VERBOSE,
)
_CONTAINERS = dict.fromkeys(("dc:rights", "dc:title", "dc:description", "exif:UserComment"), "rdf:Alt")
_CONTAINERS |= {"xmpRights:UsageTerms": "rdf:Alt", "dc:creator": "rdf:Seq", "dc:subject": "rdf:Bag"}
_CONTAINERS |= {"photoshop:SupplementalCategories": "rdf:Bag"}
_MAX_DEPTH = 16
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def read_properties(packet: bytes) -> Properties | None:
    """None for a packet that is damaged, or that defines entities, as XMP may not."""
    text = as_xml_text(packet.decode(errors="replace"))  # captions are pasted with control characters
    body = re.search(r"<(x:x[am]pmeta|rdf:RDF)\b.*</\1>", text, re.DOTALL)
    try:
        root = ElementTree.fromstring(body[0] if body else "")
    except ElementTree.ParseError:
        return None if ":RDF" in text else {}
    properties: Properties = {}
    for description in next(root.iter(f"{{{_NAMESPACES['rdf']}}}RDF"), ()):
        kept = _filtered(description, "rdf:Description", _MAX_DEPTH)
        properties |= {
            name: text_property(name, [value]) for name, value in kept.items() if name != "xml:lang"
        }
        properties |= {child.tag: child for child in kept}
    return properties


def text_property(name: str, values: Sequence[str]) -> Element:
    element, values = Element(name), [as_xml_text(value) for value in values]
    if name not in _CONTAINERS:
        element.text = "; ".join(values)
    elif _CONTAINERS[name] == "rdf:Alt":
        SubElement(SubElement(element, "rdf:Alt"), "rdf:li", {"xml:lang": "x-default"}).text = "\n".join(
            values
        )
    else:
        items = SubElement(element, _CONTAINERS[name])
        for value in values:
            SubElement(items, "rdf:li").text = value
    return element


def texts_of(element: Element) -> list[str]:
    return list(element.itertext())


def as_xml_text(text: str) -> str:
    return _NOT_XML.sub("", text)


def write_packet(properties: Iterable[Element]) -> bytes:
    description = Element("rdf:Description", {"rdf:about": ""})
    description.extend(properties)
    used = {name.split(":")[0] for element in description.iter() for name in (element.tag, *element.keys())}
    for prefix in sorted(used - {"rdf", "xml"}):
        description.set(f"xmlns:{prefix}", _NAMESPACES[prefix])
    body = ElementTree.tostring(description, encoding="unicode").replace("\r", "&#13;")
    return (
        '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        f'<rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}">{body}</rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
    ).encode()


def _filtered(element: Element, name: str, depth: int) -> Element:
    attributes = {kept: value for key, value in element.items() if (kept := _kept_name(key))}
    copy = Element(name, attributes)
    copy.text = None if len(element) else element.text
    for child in element if depth else ():
        if kept := _kept_name(child.tag):
            copy.append(_filtered(child, kept, depth - 1))
    return copy


def _kept_name(qualified: str) -> str | None:
    address, _, local = qualified[1:].partition("}")
    name = f"{_PREFIXES.get(address)}:{local}"
    return name if _KEPT.fullmatch(name) else None
