"""The paper's model, the other rows of its Table 1, and small models that train on a CPU."""

from dataclasses import replace
from typing import NamedTuple

from fastcrop.training.backbones import VMambaConfig
from fastcrop.training.sampnet.network import SAMPNetConfig
from fastcrop.training.schedule import Schedule

_SCHEDULE = Schedule(backbone_learning_rate=1e-6, weight_decay=5e-5)


class Preset(NamedTuple):
    config: SAMPNetConfig
    schedule: Schedule = _SCHEDULE
    weighted_emd: bool = True


_FULL = SAMPNetConfig()
_PLAIN = SAMPNetConfig(patterns=(), saliency=False, attributes=False)
_POOLING = SAMPNetConfig(attributes=False)
PRESETS = {
    "paper": Preset(_FULL),
    "row1": Preset(_PLAIN, weighted_emd=False),
    "row2": Preset(_PLAIN),
    "row3": Preset(replace(_POOLING, saliency=False, pattern_weights=False)),
    "row4": Preset(replace(_POOLING, saliency=False)),
    "row5": Preset(_POOLING),
    "row6": Preset(replace(_POOLING, patterns=("whole", "quarters", "thirds"))),
    "row7": Preset(replace(_POOLING, patterns=(), scales=(1, 0.75, 0.5))),
    "row8": Preset(replace(_PLAIN, attributes=True, attentional_fusion=False)),
    "row9": Preset(replace(_FULL, attentional_fusion=False)),
    "small-vmamba": Preset(SAMPNetConfig(112, VMambaConfig(width=32, depths=(1, 1, 2)), width=32)),
}
