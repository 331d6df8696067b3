"""A cropper's figures on GAIC, FCDB or FLMS, beside the constant box."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from fastcrop.training.aescrop.recipe import CropRecipe
from fastcrop.training.crops import metrics
from fastcrop.training.crops.gaic_recipe import targets_of
from fastcrop.training.data import best_crops
from fastcrop.training.evaluation.report import RESAMPLES, Report, bootstrap, exact_predictions

_MARKS = {
    "FCDB": tuple(best_crops.FCDB_FILES.values()),
    "FLMS": (best_crops.FLMS_FILE,),
    "GAIC": ("images/train", "images/val", "images/test"),
}


def recognise(root: Path) -> str:
    """The dataset in a folder, from its layout."""
    found = [name for name, marks in _MARKS.items() if any((root / mark).exists() for mark in marks)]
    if len(found) > 1:
        raise ValueError(f"{root} holds both {found[0]} and {found[1]}: give each a folder of its own")
    if not found:
        expected = ", ".join(
            f"{marks[-1 if name == 'GAIC' else 0]} ({name})" for name, marks in _MARKS.items()
        )
        raise FileNotFoundError(f"{root} is not a dataset's folder: expected one of {expected} in it")
    if found != ["GAIC"]:
        return found[0]
    return (
        "GAICv2" if any((root / mark).is_dir() for mark in ("images/val", "annotations/test")) else "GAICv1"
    )


def evaluate_cropper(
    model: Any,
    root: Path,
    split: str = "test",
    *,
    ties: str | None = None,
    seed: int = 0,
    batch_size: int = 16,
) -> Report:
    """Any `CroppingModel`'s, on its device.

    `ties` is GAIC's tie rule, by default "exact"; `seed` is the bootstrap's.
    """
    dataset = recognise(root)
    recipe = CropRecipe(root, model.config)  # its data and predictions serve any kind of cropper
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, got {seed}")
    score: Callable[[Tensor], metrics.Scores]
    facts: dict[str, Any]
    if dataset.startswith("GAIC"):
        data, ties = recipe.load(split), ties or "exact"
        score = partial(metrics.accuracy_scores, targets=targets_of(data.labels), ties=ties)
        facts, note = {"ties": ties}, f"acc_K_N is in percent. Ties ({ties}): {metrics.TIE_RULES.get(ties)}."
    elif ties is not None:
        raise ValueError(f"ties are between GAIC's scores, and {root} holds {dataset}")
    else:
        examples = (best_crops.list_fcdb if dataset == "FCDB" else best_crops.list_flms)(root, split)
        data, left_out = best_crops.best_crop_data(examples, recipe.photos, root)
        score = partial(metrics.overlap_scores, corners=data.labels["corners"])
        facts = {"listed": len(examples), "left_out": left_out}
        note = (
            f"Used {len(data):,} of {len(examples):,} photographs. "
            f"Left out: {best_crops.describe(left_out)}.\n"
            "A higher iou and a lower displacement are better."
        )
    constant = score(metrics.constant_box(len(data)))
    scores = score(exact_predictions(recipe, model, data, batch_size)["corners"])
    return Report(
        {"dataset": dataset, "split": split, "images": len(data), **facts, "seed": seed},
        metrics.means(scores),
        {"constant box": metrics.means(constant)},
        [note, f"Intervals are from {RESAMPLES:,} bootstrap resamples of the images, with seed {seed}."],
        bootstrap(scores, seed),
        bootstrap({name: values - constant[name] for name, values in scores.items()}, seed),
    )
