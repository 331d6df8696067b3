"""Models built on the kernels, and their training."""

from fastcrop.training.backbones import load_pretrained
from fastcrop.training.cropping import Cropper
from fastcrop.training.models import create_model, load_model
from fastcrop.training.sampnet.scorer import Scorer
from fastcrop.training.weights import save_model

__all__ = ["Cropper", "Scorer", "create_model", "load_model", "load_pretrained", "save_model"]
