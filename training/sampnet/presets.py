"""The paper's model, the other rows of its Table 1, and small models that train on a CPU."""

from dataclasses import replace

from fastcrop.training.backbones import VMambaConfig
from fastcrop.training.recipe import Preset
from fastcrop.training.sampnet.network import SAMPNetConfig
from fastcrop.training.schedule import Schedule

_PAPER = Schedule(
    backbone_learning_rate=1e-6, weight_decay=5e-5, max_gradient_norm=0, optimizer="adam", decay="plateau"
)


_PLAIN = SAMPNetConfig(patterns=(), saliency=False, attributes=False)
_POOLING = SAMPNetConfig(attributes=False)
_SMALL = SAMPNetConfig(image_size=112, width=64, dropout=0.1)
_SMALL_VMAMBA = VMambaConfig(width=32, depths=(1, 2, 4), mlp_ratio=2.0, drop_path_rate=0.0, num_classes=0)
_SHORT = Schedule(learning_rate=3e-4, warmup_steps=50, weight_decay=0.05, max_gradient_norm=0, decay="cosine")
PRESETS = {
    "paper": Preset("the paper's model and schedule", SAMPNetConfig(), _PAPER),
    "row1": Preset("Table 1's ResNet-18 alone", _PLAIN, _PAPER, settings={"weighted_emd": False}),
    "row2": Preset("row1 with weighted EMD", _PLAIN, _PAPER),
    "row3": Preset("row2 with patterns", replace(_POOLING, saliency=False, pattern_weights=False), _PAPER),
    "row4": Preset("row3 with pattern weights", replace(_POOLING, saliency=False), _PAPER),
    "row5": Preset("row4 with saliency", _POOLING, _PAPER),
    "row6": Preset(
        "row5 on a spatial pyramid", replace(_POOLING, patterns=("whole", "quarters", "thirds")), _PAPER
    ),
    "row7": Preset("row5 on an image pyramid", replace(_POOLING, patterns=(), scales=(1, 0.75, 0.5)), _PAPER),
    "row8": Preset(
        "row2 with attributes", SAMPNetConfig(patterns=(), saliency=False, attentional_fusion=False), _PAPER
    ),
    "row9": Preset("row5 with attributes", SAMPNetConfig(attentional_fusion=False), _PAPER),
    "small": Preset(
        "ResNet-18 at 112 px with a narrow head, for a CPU",
        _SMALL,
        replace(_SHORT, epochs=2, backbone_learning_rate=1e-4),
    ),
    "small-vmamba": Preset(
        "the same on a small VMamba",
        replace(_SMALL, backbone=_SMALL_VMAMBA),
        replace(_SHORT, epochs=3, backbone_learning_rate=3e-4),
    ),
}
