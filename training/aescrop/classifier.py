"""The composition classifier, whose Grad-CAM maps are MCAB."""

from dataclasses import replace

from torch import Tensor, nn

from fastcrop.training.backbones.vmamba import EncoderConfig, VMamba
from fastcrop.training.data.kupcp import COMPOSITIONS


class CompositionClassifier(nn.Module):
    """A VMamba that knows the size it was trained at, and whose new head learns apart from its backbone."""

    architecture = "aescrop_classifier"
    default_config = EncoderConfig()

    def __init__(self, config: EncoderConfig, *, backend: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.backbone = VMamba(config.backbone, backend=backend)
        self.head = nn.Linear(config.backbone.widths[-1], len(COMPOSITIONS))

    def forward(self, images: Tensor) -> Tensor:
        """Logits of COMPOSITIONS, in float32."""
        return self.head(self.backbone(images)).float()

    def as_vmamba(self) -> VMamba:
        """A copy in the form that AesCrop holds."""
        model = VMamba(replace(self.config.backbone, num_classes=len(COMPOSITIONS)))
        model.load_state_dict(self.backbone.state_dict() | self.head.state_dict(prefix="classifier.head."))
        return model
