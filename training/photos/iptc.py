"""IPTC's older form of credits and captions (IIM), which news agencies still use."""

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
    120: "dc:description",
    122: "photoshop:CaptionWriter",
}
_VERSION, _DATE, _TIME, _CONTACT = 0, 55, 60, 118
_KEPT = {
    (1, 90),
    *((2, number) for number in (_VERSION, _DATE, _TIME, _CONTACT, *XMP_NAMES)),
}  # 1:90, charset
_MARKER, _RESOURCE = 0x1C, b"8BIM\x04\x04"


def read_datasets(block: bytes) -> Datasets:
    """From IIM itself, or from the Photoshop resources that wrap it. Damage ends the list."""
    if block[:1] != bytes([_MARKER]):
        block = _unwrapped(block)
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


def write_datasets(datasets: Datasets) -> bytes:
    return b"".join(struct.pack(">BBBH", _MARKER, *key, len(value)) + value for *key, value in datasets)


def as_photoshop_resource(block: bytes) -> bytes:
    return _RESOURCE + struct.pack(">HI", 0, len(block)) + block + bytes(len(block) % 2)


def _unwrapped(resources: bytes) -> bytes:
    at = resources.find(b"8BIM")
    while 0 <= at <= len(resources) - 12:
        length_at = at + 6 + (resources[at + 6] + 2) // 2 * 2  # after a name, padded to an even length
        start, length = length_at + 4, int.from_bytes(resources[length_at : length_at + 4])
        if resources.startswith(_RESOURCE, at):
            return resources[start : start + length]
        at = start + length + length % 2
    return b""
