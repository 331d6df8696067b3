"""Tiny models and datasets."""

from itertools import product

import numpy as np
from PIL import Image

TINY_BACKBONE = {"width": 4, "depths": (1, 1), "drop_path_rate": 0.2}
TINY_AESCROP = {
    "image_size": 24,
    "backbone": TINY_BACKBONE,
    "classifier": TINY_BACKBONE | {"num_classes": 9},
    "prior": "saliency",
    "width": 8,
    "heads": 2,
    "layers": 2,
    "feedforward": 8,
    "queries": 5,
}


def make_gaic(root, **counts):
    """Noise photographs, 60 wide and 48 high, with 16 rated crops each. Giving `val` makes v2's layout."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        images = root / "images" / split
        annotations = root / "annotations" / (split if "val" in counts else "")
        images.mkdir(parents=True)
        annotations.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = random.integers(0, 256, (48, 60, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(images / f"{split}{index}.jpg")
            lines = [
                f"{top:4} {left:4} {bottom:4} {right:4} {random.uniform(1, 5):.2f} \n"
                for top, left, bottom, right in product((2, 6), (2, 7), (42, 46), (52, 57))
            ]
            (annotations / f"{split}{index}.txt").write_text("".join(lines))
    return root
