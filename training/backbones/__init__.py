"""Image encoders."""

from fastcrop.training.backbones.pretrained import load_pretrained
from fastcrop.training.backbones.vmamba import VARIANTS, VMamba, VMambaConfig

__all__ = ["VARIANTS", "VMamba", "VMambaConfig", "load_pretrained"]
