"""Starting a backbone from a file of trained weights."""

from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fastcrop.training.backbones.resnet import ResNet18
from fastcrop.training.backbones.vmamba import VARIANTS, VMamba, VMambaConfig, current_name
from fastcrop.training.runtime.downloads import downloaded
from fastcrop.training.runtime.extras import import_extra
from fastcrop.training.runtime.pickled import read_pickled
from fastcrop.training.runtime.storage import read_tensors
from fastcrop.training.weights import load_exactly

IMAGENET = Path("imagenet")  # in place of a file, it asks for the authors' ImageNet weights

_HEAD, _NORM, _BACKBONE = "classifier.head.", "classifier.norm.", "backbone."
_RELEASES = "https://github.com/MzeroMiko/VMamba/releases/download/"
_IMAGENET_VMAMBAS = {
    "vmamba_tiny_s1l8": "%23v2cls/vssm1_tiny_0230s_ckpt_epoch_264.pth",
    "vmamba_small_s1l20": "%23v2cls/vssm1_small_0229s_ckpt_epoch_240.pth",
    "vmamba_base_s1l20": "%23v2cls/vssm1_base_0229s_ckpt_epoch_225.pth",
    "vmamba_tiny_s2l5": "%23v2cls/vssm_tiny_0230_ckpt_epoch_262.pth",
    "vmamba_small_s2l15": "%23v2cls/vssm_small_0229_ckpt_epoch_222.pth",
    "vmamba_base_s2l15": "%23v2cls/vssm_base_0229_ckpt_epoch_237.pth",
    "vanilla_vmamba_tiny": "%23v0cls/vssmtiny_dp01_ckpt_epoch_292.pth",
    "vanilla_vmamba_small": "%23v0cls/vssmsmall_dp03_ckpt_epoch_238.pth",
    "vanilla_vmamba_base": "%23v0cls/vssmbase_dp06_ckpt_epoch_241.pth",
}
_IMAGENET_RESNET = "timm/resnet18.tv_in1k"


def load_pretrained(model: VMamba, path: str | Path, *, head: bool = True, key: str = "model") -> None:
    """Load one of the VMamba authors' checkpoints, or a `.safetensors` file from `save_model`.

    From the file of a model that is built on a VMamba, such as a cropper or an mmdet or mmseg model, that
    backbone is read. Every tensor must fit, or nothing is loaded.

    Args:
        head: False keeps the model's own head, to train it on other classes.
        key: The entry of a checkpoint to read; "model_ema" holds the averaged weights.
    """
    path = Path(path)
    state = read_tensors(path, "weights")[0] if path.suffix == ".safetensors" else read_pickled(path, key)
    state = {current_name(name): tensor for name, tensor in _backbone_of(state).items()}
    # For dense prediction each stage's map has a norm, and the last stands where the classifier's would.
    last_norm = f"outnorm{len(model.config.depths) - 1}."
    state = {name.replace(last_norm, _NORM): tensor for name, tensor in state.items()}
    state = {name: tensor for name, tensor in state.items() if not name.startswith("outnorm")}
    if not head or model.config.num_classes == 0:
        state = {name: tensor for name, tensor in state.items() if not name.startswith(_HEAD)}
        state |= model.classifier.head.state_dict(prefix=_HEAD)
    load_exactly(model, state, path)


def _backbone_of(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removeprefix(_BACKBONE): t for name, t in state.items() if name.startswith(_BACKBONE)
    } or state


def backbone_file(weights: Path | None, config: VMambaConfig | None) -> Path | None:
    """The file that `weights` stands for, with a VMamba of that configuration or, without one, ResNet-18."""
    if weights is None or Path(weights) != IMAGENET:
        return weights
    return imagenet_resnet_file() if config is None else imagenet_vmamba_file(config)


def imagenet_vmamba_file(config: VMambaConfig) -> Path:
    """The authors' checkpoint of the variant that has this shape, downloaded on first use."""
    for name, address in _IMAGENET_VMAMBAS.items():
        if (
            replace(VARIANTS[name], drop_path_rate=config.drop_path_rate, num_classes=config.num_classes)
            == config
        ):
            return downloaded(_RELEASES + address, read_pickled)
    raise ValueError(f"there are ImageNet weights only for the published VMambas: {', '.join(VARIANTS)}")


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
    state = {name: tensor for name, tensor in _backbone_of(state).items() if not name.startswith("fc.")}
    load_exactly(model, counters | state, path)
    return model
