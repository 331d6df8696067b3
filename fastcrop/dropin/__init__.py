"""Other projects' interfaces, served by our kernels."""

from fastcrop.dropin import mamba_ssm, vmamba
from fastcrop.dropin.imports import install
from fastcrop.dropin.patching import PatchReport, patch

__all__ = ["PatchReport", "install", "mamba_ssm", "patch", "vmamba"]
