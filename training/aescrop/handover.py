"""Reading each stage's weights, and refusing another stage's or another shape's."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastcrop.training.aescrop.classifier import CompositionClassifier
from fastcrop.training.aescrop.network import AesCrop, Detector
from fastcrop.training.backbones import VMamba
from fastcrop.training.weights import load_as

_CLASSIFIER = "a composition classifier (from `fastcrop train composition`)"
# These leave the meaning of the detector's weights as it is.
_FREE_TO_CHANGE = ("image_size", "prior", "classifier", "dropout", "drop_path_rate")


def load_detector(path: Path) -> Detector:
    return load_as(path, [Detector], "a detector (from `fastcrop train detection`)")


def load_composition_classifier(path: Path) -> CompositionClassifier:
    return load_as(path, [CompositionClassifier], _CLASSIFIER)


def load_classifier(path: Path, image_size: int) -> VMamba:
    """MCAB's classifier: the composition stage's, or any VMamba with a head."""
    classifier = load_as(path, [CompositionClassifier, VMamba], _CLASSIFIER)
    if isinstance(classifier, VMamba):
        if not classifier.config.num_classes:
            raise ValueError(f"{path} holds a VMamba with no head, not {_CLASSIFIER}")
        return classifier
    if classifier.config.image_size != image_size:
        raise ValueError(
            f"{path} was trained at {classifier.config.image_size} px, and would be shown this model's "
            f"{image_size} px: train both with the same --preset and --image-size"
        )
    return classifier.as_vmamba()


def start_from_detector(model: AesCrop, path: Path) -> None:
    """Take all of a detector but its score head."""
    detector = load_detector(path)
    theirs, ours = _shape(detector), _shape(model)
    if differing := [name for name in ours if theirs[name] != ours[name]]:
        name = differing[0]
        raise ValueError(
            f"{path} holds a detector of another shape ({name} is {theirs[name]} in the file and "
            f"{ours[name]} here): train both with the same --preset, --backbone and --layers"
        )
    for name, part in detector.named_children():
        if part is not detector.score_head:
            model.get_submodule(name).load_state_dict(part.state_dict())


def _shape(model: AesCrop | Detector) -> dict[str, Any]:
    options = asdict(model.config)
    options |= {f"backbone.{name}": value for name, value in options.pop("backbone").items()}
    return {name: value for name, value in options.items() if not name.endswith(_FREE_TO_CHANGE)}
