import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

TOLERANCE = 1e-4


def read_golden(name):
    """A file's tensors and its decoded metadata."""
    path = Path(__file__).with_name(f"{name}.safetensors")
    with safe_open(path, "pt") as file:
        return load_file(path), {key: json.loads(value) for key, value in file.metadata().items()}
