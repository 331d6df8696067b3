"""A tiny SAMP-Net, and a dataset in CADB's layout."""

import json

import numpy as np
from PIL import Image

from fastcrop.training.data.cadb import ATTRIBUTE_KEYS
from tests.training.samples import TINY_BACKBONE

TINY_SAMPNET = {"image_size": 56, "backbone": TINY_BACKBONE, "width": 4}


def make_cadb(root, train=10, test=4):
    """Noise photographs, the brighter the better rated."""
    random = np.random.default_rng(0)
    names = [f"{number}.jpg" for number in range(1, train + test + 1)]
    (root / "images").mkdir(parents=True)
    scores = {}
    for index, name in enumerate(names):
        level = index % 4
        pixels = random.integers(50 * level, 50 * level + 100, (48, 60, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / "images" / name)
        scores[name] = {"dist": np.roll([0.6, 0.4, 0, 0, 0], level).tolist(), "mean": level + 1.4}
    files = {
        "split": {"train": names[:train], "test": names[train:]},
        "composition_scores": scores,
        "composition_attributes": {
            name: {key: int(random.integers(-2, 3)) / 2 for key in ("Light", *reversed(ATTRIBUTE_KEYS))}
            for name in names
        },
        "emdloss_weight": {name: random.uniform(0.5, 1.5) for name in names[:train]},
    }
    for stem, contents in files.items():
        (root / f"{stem}.json").write_text(json.dumps(contents))
    return root
