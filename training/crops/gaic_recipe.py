"""What every cropper that learns from GAIC shares: its data and its figures."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from fastcrop.training.crops.metrics import MOST_RETURNED, TIE_RULES, accuracies, constant_box_accuracies
from fastcrop.training.data import gaic
from fastcrop.training.data.cache import Photos, fingerprint
from fastcrop.training.data.squares import square_photos
from fastcrop.training.data.targets import Targets, pad_targets
from fastcrop.training.photos import normalise
from fastcrop.training.photos.drawing import draw_boxes
from fastcrop.training.recipe import Batch, Figures, Recipe, Split


class GaicRecipe(Recipe):
    """`predict` gives ranked "corners". A split's labels are the fields of `Targets`."""

    monitor = "acc_mean"
    dataset = "GAIC v1 or v2, as downloaded"

    def photos(self, paths: Sequence[Path]) -> Photos:
        """What the model sees of each photograph, with its original "size"."""
        return square_photos(paths, self.config.image_size, self.config.saliency_cells)

    def inputs(self) -> dict[str, Any]:
        return {f"{s}_data": fingerprint(chain(*gaic.list_split(self.root, s))) for s in ("train", "val")}

    def load(self, split: str) -> Split:
        examples = gaic.list_split(self.root, split)
        photos = self.photos([example.photo for example in examples])
        crops = photos.build(lambda i, arrays: gaic.read_crops(examples[i].labels, *arrays["size"].tolist()))
        targets, names = pad_targets(crops), [example.photo.name for example in examples]
        return Split(names, [photos], targets._asdict(), counts={"good_crops": targets.good.sum(1)})

    def predict(self, model: Any, batch: Batch) -> Batch:
        proposals = model.propose(normalise(batch["pixels"]), batch["size"], batch.get("saliency"))
        return {"corners": proposals.corners[:, :MOST_RETURNED]}

    def figures(self, predictions: Batch, data: Split) -> Figures:
        return accuracies(predictions["corners"], targets_of(data.labels))

    def baselines(self, data: Split) -> dict[str, Figures]:
        return {"constant box": constant_box_accuracies(targets_of(data.labels))}

    def notes(self) -> list[str]:
        return [*super().notes(), f"acc_K_N is in percent; {TIE_RULES['exact']}."]

    def pictures(self, predictions: Batch, batch: Batch) -> Tensor | None:
        """The best-rated crop in green, and the model's first in red."""
        if "pixels" not in batch:
            return None
        return draw_boxes(batch["pixels"], lime=batch["corners"][:, :1], red=predictions["corners"][:, :1])


def targets_of(tensors: Mapping[str, Tensor]) -> Targets:
    return Targets(*(tensors[name] for name in Targets._fields))
