"""Reading each stage's weights, and refusing another stage's or another shape's."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from fastcrop.training.aescrop.classifier import CompositionClassifier
from fastcrop.training.aescrop.network import AesCrop, Detector
from fastcrop.training.backbones import VMamba
from fastcrop.training.models import load_model

Model = TypeVar("Model", CompositionClassifier, Detector)

_MADE_BY = {
    CompositionClassifier: "a composition classifier (from `fastcrop train composition`)",
    Detector: "a detector (from `fastcrop train detection`)",
    AesCrop: "a cropper (from `fastcrop train aescrop`)",
}
# These leave the meaning of the detector's weights as it is.
_FREE_TO_CHANGE = ("image_size", "prior", "classifier", "dropout", "drop_path_rate")


def load_stage(kind: type[Model], path: Path) -> Model:
    return _of_kind(kind, load_model(path), path)


def load_classifier(path: Path, image_size: int) -> VMamba:
    """MCAB's classifier: the composition stage's, or any VMamba with a head."""
    model = load_model(path)
    if isinstance(model, VMamba) and model.config.num_classes:
        return model
    classifier = _of_kind(CompositionClassifier, model, path)
    if classifier.config.image_size != image_size:
        raise ValueError(
            f"{path} was trained at {classifier.config.image_size} px, and would be shown this model's "
            f"{image_size} px: train both with the same --preset and --image-size"
        )
    return classifier.as_vmamba()


def start_from_detector(model: AesCrop, path: Path) -> None:
    """Take all of a detector but its score head."""
    detector = load_stage(Detector, path)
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


def _of_kind(kind: type[Model], model: Any, path: Path) -> Model:
    if not isinstance(model, kind):
        held = _MADE_BY.get(type(model), f"a {model.architecture} model")
        raise ValueError(f"{path} holds {held}, not {_MADE_BY[kind]}")
    return model


def _shape(model: AesCrop | Detector) -> dict[str, Any]:
    options = asdict(model.config)
    options |= {f"backbone.{name}": value for name, value in options.pop("backbone").items()}
    return {name: value for name, value in options.items() if not name.endswith(_FREE_TO_CHANGE)}
