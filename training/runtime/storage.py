"""Files that are written whole or not at all, and say which format they are in."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

# Every earlier version of a format stays readable; tests/training/formats keeps a file of each.
VERSIONS = {"weights": 1, "checkpoint": 3, "options": 2}


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write, as on a full disk, does not say which file it was for."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_atomically(path: Path, contents: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def encode_record(kind: str, record: Mapping[str, Any]) -> str:
    return json.dumps({"format": f"fastcrop-{kind}", "version": VERSIONS[kind], **record}, indent=1)


def decode_record(kind: str, text: str | bytes, source: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except ValueError:
        record = None
    return check_record(kind, record, source)


def check_record(kind: str, record: Any, source: Path) -> dict[str, Any]:
    """Takes the format's name and version out of it."""
    if not isinstance(record, dict) or record.pop("format", None) != f"fastcrop-{kind}":
        raise ValueError(f"{source} is not a fastcrop {kind} file")
    if (version := record.pop("version", None)) not in range(1, VERSIONS[kind] + 1):
        raise ValueError(
            f"{source} has format version {version}, and this fastcrop reads up to {VERSIONS[kind]}: "
            "upgrade fastcrop"
        )
    return record


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Write a safetensors file whose "fastcrop" metadata entry is `record`, as JSON."""
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(dense, {"fastcrop": encode_record(kind, record)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no {kind} file at {path}")
    try:
        with safe_open(path, "pt") as file:
            record = decode_record(kind, (file.metadata() or {}).get("fastcrop", ""), path)
            # Copies, so that nothing keeps a mapping of a file that will be replaced.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, record  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error})") from error
