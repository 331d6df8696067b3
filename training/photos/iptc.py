"""IPTC's older form of credits and captions (IIM), which news agencies still use."""

import re
import struct

Datasets = list[tuple[int, int, bytes]]  # record, dataset and value

# The datasets of record 2 that are kept, with their names in XMP. Places and the preview are not here.
XMP_NAMES = {
    5: "dc:title",
    10: "photoshop:Urgency",
    15: "photoshop:Category",
    20: "photoshop:SupplementalCategories",
    25: "dc:subject",
    40: "photoshop:Instructions",
    80: "dc:creator",
    85: "photoshop:AuthorsPosition",
    103: "photoshop:TransmissionReference",
    105: "photoshop:Headline",
    110: "photoshop:Credit",
    115: "photoshop:Source",
    116: "dc:rights",
    118: "exif:UserComment",  # a contact, in free text, for which XMP has only separate fields
    120: "dc:description",
    122: "photoshop:CaptionWriter",
}
_CHARSET, _VERSION, _DATE, _TIME = (1, 90), (2, 0), (2, 55), (2, 60)
_KEPT = {_CHARSET, _VERSION, _DATE, _TIME, *((2, number) for number in XMP_NAMES)}
_MARKER = 0x1C
_IIM, _COPYRIGHTED, _RIGHTS_URL = b"8BIM\x04\x04", b"8BIM\x04\x0a", b"8BIM\x04\x0b"  # Photoshop's resources


def read_datasets(block: bytes) -> Datasets:
    """From IIM itself, or from the Photoshop resources that wrap it. Damage ends the list."""
    if block[:1] != bytes([_MARKER]):
        block = _resource(block, _IIM)
    datasets, at = [], 0
    while at + 5 <= len(block) and block[at] == _MARKER:
        record, number, length = struct.unpack_from(">BBH", block, at + 1)
        at += 5
        if length & 0x8000:  # a long value, such as a preview, gives the length of its length
            digits = length & 0x7FFF
            at += digits + int.from_bytes(block[at : at + digits])
            continue
        if (record, number) in _KEPT:
            datasets.append((record, number, block[at : at + length]))
        at += length
    return datasets


def read_rights(resources: bytes) -> dict[str, bytes]:
    """What Photoshop keeps beside IIM, by its names in XMP."""
    marked = b"True" if _resource(resources, _COPYRIGHTED) == b"\1" else b""
    rights = {"xmpRights:Marked": marked, "xmpRights:WebStatement": _resource(resources, _RIGHTS_URL)}
    return {name: value for name, value in rights.items() if value}


def date_created(datasets: Datasets) -> str | None:
    """As XMP writes it."""
    values = {(record, number): value.decode("latin-1") for record, number, value in datasets}
    if not (day := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", values.get(_DATE, ""))):
        return None
    time = re.fullmatch(r"(\d\d)(\d\d)(\d\d)(?:([+-]\d\d)(\d\d))?", values.get(_TIME, ""))
    clock = time.expand(r"T\1:\2:\3\4:\5").removesuffix(":") if time else ""
    return "-".join(day.groups()) + clock


def write_datasets(datasets: Datasets) -> bytes:
    return b"".join(struct.pack(">BBBH", _MARKER, *key, len(value)) + value for *key, value in datasets)


def as_photoshop_resource(block: bytes) -> bytes:
    return _IIM + struct.pack(">HI", 0, len(block)) + block + bytes(len(block) % 2)


def _resource(resources: bytes, kind: bytes) -> bytes:
    at = resources.find(b"8BIM")
    while 0 <= at <= len(resources) - 12:
        length_at = at + 6 + (resources[at + 6] + 2) // 2 * 2  # after a name, padded to an even length
        start, length = length_at + 4, int.from_bytes(resources[length_at : length_at + 4])
        if resources.startswith(kind, at):
            return resources[start : start + length]
        at = start + length + length % 2
    return b""
