"""Starting a backbone from a file of trained weights."""

import pickle
from collections import OrderedDict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fastcrop.training.backbones.resnet import ResNet18
from fastcrop.training.backbones.vmamba import VMamba, current_name
from fastcrop.training.runtime.extras import import_extra
from fastcrop.training.runtime.storage import read_tensors
from fastcrop.training.weights import load_exactly

_HEAD, _BACKBONE = "classifier.head.", "backbone."
_IMAGENET_RESNET = "timm/resnet18.tv_in1k"


def load_pretrained(model: VMamba, path: str | Path, *, head: bool = True, key: str = "model") -> None:
    """Load one of the VMamba authors' checkpoints, or a `.safetensors` file from `save_model`.

    From the file of a model that is built on a VMamba, such as a ranker, that backbone is read. Every tensor
    must fit, or nothing is loaded.

    Args:
        head: False keeps the model's own head, to train it on other classes.
        key: The entry of a checkpoint to read; "model_ema" holds the averaged weights.
    """
    path = Path(path)
    state = read_tensors(path, "weights")[0] if path.suffix == ".safetensors" else read_pickled(path, key)
    inner = {name.removeprefix(_BACKBONE): t for name, t in state.items() if name.startswith(_BACKBONE)}
    state = {current_name(name): tensor for name, tensor in (inner or state).items()}
    if not head or model.config.num_classes == 0:
        state = {name: tensor for name, tensor in state.items() if not name.startswith(_HEAD)}
        state |= model.classifier.head.state_dict(prefix=_HEAD)
    load_exactly(model, state, path)


def imagenet_resnet_file() -> Path:
    """torchvision's original ImageNet weights for ResNet-18, downloaded on first use."""
    hub = import_extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(_IMAGENET_RESNET, "model.safetensors"))
    except Exception as error:  # its HTTP client's errors have no base in common with its own
        raise OSError(
            f"cannot download the ImageNet weights {_IMAGENET_RESNET} from Hugging Face "
            f"({type(error).__name__}): give that model.safetensors, or torchvision's resnet18-f37072fd.pth, "
            "with --backbone-weights FILE"
        ) from error


def pretrained_resnet(path: Path) -> ResNet18:
    """From timm's or torchvision's file of ResNet-18. The classifier is dropped."""
    try:
        state = load_file(path) if path.suffix == ".safetensors" else read_pickled(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error})") from error
    model = ResNet18()
    # torchvision's file is older than these counters, which no result depends on.
    counters = {name: t for name, t in model.named_buffers() if name.endswith("num_batches_tracked")}
    load_exactly(model, counters | {name: t for name, t in state.items() if not name.startswith("fc.")}, path)
    return model


def read_pickled(path: Path, key: str = "model") -> dict[str, Tensor]:
    """The state dict in a file from `torch.save`. Only tensors and plain containers are unpickled."""
    # VMamba's files carry their training configuration, a dict subclass that a plain one can stand in for.
    with path.open("rb") as file, torch.serialization.safe_globals([(OrderedDict, "yacs.config.CfgNode")]):
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
            raise ValueError(
                f"{path} is damaged, is not a checkpoint, or holds objects that are not safe to load"
            ) from error
    state = contents.get(key, contents) if isinstance(contents, dict) else None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} holds no state dict, neither bare nor under {key!r}")
    return state
