"""A trained SAMP-Net, from one of our files or the authors'."""

from pathlib import Path

from fastcrop.training.runtime.downloads import downloaded
from fastcrop.training.runtime.pickled import read_pickled
from fastcrop.training.sampnet.network import SAMPNet
from fastcrop.training.weights import load_as, load_exactly

_AUTHORS_WEIGHTS = (
    "https://www.dropbox.com/scl/fi/k1yuyhotuk9ky3m41iobg/samp_net.pth?rlkey=aoqqxv27wd5qqj3pytxki6vi3&dl=1"
)


def authors_file() -> Path:
    """Their samp_net.pth, of about 180 MB, downloaded on first use."""
    return downloaded(_AUTHORS_WEIGHTS, read_pickled)


def load_sampnet(path: str | Path | None = None, *, backend: str | None = None) -> SAMPNet:
    """By default the authors'. It is on the CPU, in evaluation mode.

    A file that is not `.safetensors` is a state dict of the paper's model.
    """
    path = authors_file() if path is None else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file at {path}")
    if path.suffix.lower() == ".safetensors":
        return load_as(path, [SAMPNet], "SAMP-Net", backend=backend)
    state, model = read_pickled(path), SAMPNet(SAMPNet.default_config)
    load_exactly(model, state, path)
    return model.eval()
