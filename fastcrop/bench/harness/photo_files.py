"""Made-up photographs for the jobs to read."""

from importlib import import_module
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

JPEG_QUALITY = 93


def write_photos(folder: Path, count: int, size: tuple[int, int], suffix: str = ".jpg") -> list[Path]:
    """Files of noise with a photograph's detail at every scale, so as to cost as much to decode."""
    random, photo = np.random.default_rng(0), Image.new("RGB", (1, 1), "grey")
    for shrink, contrast, colours in (252, 70, 3), (42, 30, 3), (7, 16, 1), (2, 9, 1), (1, 4, 1):
        width, height = (max(side // shrink, 1) for side in size)
        detail = random.integers(-contrast, contrast + 1, (height, width, colours), dtype=np.int16)
        enlarged = np.asarray(photo.resize((width, height), Image.Resampling.BICUBIC))
        photo = Image.fromarray((enlarged + detail).clip(0, 255).astype(np.uint8))
    folder.mkdir(parents=True)
    paths = [folder / f"{index:04}{suffix}" for index in range(count)]
    for index, path in enumerate(paths):
        if suffix == ".jpg":
            ImageChops.offset(photo, *divmod(index, photo.height)).save(path, quality=JPEG_QUALITY)
        elif index:  # the other formats are slow to encode
            path.write_bytes(paths[0].read_bytes())
        elif suffix == ".heic":
            import_module("pillow_heif").from_pillow(photo).save(
                path, quality=50, enc_params={"preset": "fast"}
            )
        else:
            photo.save(path)
    return paths
