"""Made-up files in the layouts of KU-PCP, COCO, FCDB and FLMS."""

import json

import numpy as np
from PIL import Image
from scipy.io import savemat


def save_noise(path, size=(60, 48), seed=0):
    """Coarse noise, which still tells one photograph from another at a tiny size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), dtype=np.uint8)
    Image.fromarray(cells).resize(size).save(path)


def flag_row(*classes):
    return " ".join(str(int(index in classes)) for index in range(9))


def make_kupcp(root, rows=8):
    """Image k has class k - 1, but 2 is missing, 3 has none and 5 has two. 4 lacks its end marker."""
    lines = [flag_row(index % 9) for index in range(rows)]
    lines[2], lines[4] = flag_row(), flag_row(4, 8)
    for split in ("train", "test"):
        for number in (1, *range(3, rows + 1)):
            save_noise(root / f"{split}_img/{number:04}.jpg", seed=number)
        cut = root / f"{split}_img/0004.jpg"
        cut.write_bytes(cut.read_bytes()[:-2])
        (root / f"{split}_label.txt").write_text("\n".join(lines) + "\n")
    return root


def make_coco(folder, file, boxes):
    """`boxes` holds each image's annotations. The images are 60 wide and 48 high."""
    images = [{"id": 10 + i, "file_name": f"{i}.jpg", "width": 60, "height": 48} for i in range(len(boxes))]
    for index, image in enumerate(images):
        save_noise(folder / image["file_name"], seed=index)
    annotations = [{"image_id": 10 + index, **box} for index, image in enumerate(boxes) for box in image]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"images": images, "annotations": annotations}))


def make_fcdb(root, crops):
    """`crops` maps a name to left, top, width, height. The caller saves the photographs under data/."""
    entries = [{"url": f"https://example.org/1/{name}", "crop": crop} for name, crop in crops.items()]
    (root / "cropping_testing_set.json").write_text(json.dumps(entries))


def make_flms(root, crops):
    """`crops` maps a name to rows of top, left, bottom, right."""
    table = np.empty((len(crops), 1), dtype=[("filename", object), ("bbox", object)])
    for index, (name, rows) in enumerate(crops.items()):
        save_noise(root / "image" / name, (120, 48))
        table[index, 0] = name, np.array(rows, dtype=np.int16)
    savemat(root / "500_image_dataset.mat", {"img_gt": table})
