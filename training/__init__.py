"""Models built on the kernels, and their training."""

from fastcrop.training.backbones import load_pretrained
from fastcrop.training.inference import Cropper, Scorer
from fastcrop.training.models import create_model, load_model
from fastcrop.training.weights import save_model

__all__ = ["Cropper", "Scorer", "create_model", "load_model", "load_pretrained", "save_model"]
