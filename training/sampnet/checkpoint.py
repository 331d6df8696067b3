"""A trained SAMP-Net, from one of our files or the authors'."""

from pathlib import Path

from fastcrop.training.backbones.pretrained import read_pickled
from fastcrop.training.sampnet.network import SAMPNet
from fastcrop.training.weights import load_as, load_exactly

WHERE_TO_GET_WEIGHTS = (
    "download the authors' samp_net.pth (about 180 MB) from the links in the README of "
    "https://github.com/bcmi/Image-Composition-Assessment-Dataset-CADB, "
    "or train your own with `fastcrop train sampnet`"
)


def load_sampnet(path: str | Path | None, *, backend: str | None = None) -> SAMPNet:
    """On the CPU, in evaluation mode. A file that is not `.safetensors` is a state dict of the full model."""
    if path is None:
        raise ValueError(
            f"SAMP-Net needs a file of weights, and none comes with fastcrop: {WHERE_TO_GET_WEIGHTS}"
        )
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file at {path}: {WHERE_TO_GET_WEIGHTS}")
    if path.suffix.lower() == ".safetensors":
        return load_as(path, [SAMPNet], "SAMP-Net", backend=backend)
    state, model = read_pickled(path), SAMPNet(SAMPNet.default_config)
    load_exactly(model, state, path)
    return model.eval()
