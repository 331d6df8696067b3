"""The paper's model, the other rows of its Table 1, and small models that train on a CPU."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from fastcrop.training.ranker.network import RankerConfig
from fastcrop.training.sampnet.network import SAMPNetConfig
from fastcrop.training.schedule import Schedule

_PAPER = Schedule(
    backbone_learning_rate=1e-6, weight_decay=5e-5, max_gradient_norm=0, optimizer="adam", decay="plateau"
)


class Preset(NamedTuple):
    config: SAMPNetConfig
    schedule: Schedule = _PAPER
    settings: Mapping[str, Any] = MappingProxyType({})  # the recipe's


_PLAIN = SAMPNetConfig(patterns=(), saliency=False, attributes=False)
_POOLING = SAMPNetConfig(attributes=False)
_SMALL = SAMPNetConfig(image_size=112, width=64, dropout=0.1)
_SHORT = Schedule(learning_rate=3e-4, warmup_steps=50, weight_decay=0.05, max_gradient_norm=0, decay="cosine")
PRESETS = {
    "paper": Preset(SAMPNetConfig()),
    "row1": Preset(_PLAIN, settings={"weighted_emd": False}),
    "row2": Preset(_PLAIN),
    "row3": Preset(replace(_POOLING, saliency=False, pattern_weights=False)),
    "row4": Preset(replace(_POOLING, saliency=False)),
    "row5": Preset(_POOLING),
    "row6": Preset(replace(_POOLING, patterns=("whole", "quarters", "thirds"))),
    "row7": Preset(replace(_POOLING, patterns=(), scales=(1, 0.75, 0.5))),
    "row8": Preset(SAMPNetConfig(patterns=(), saliency=False, attentional_fusion=False)),
    "row9": Preset(SAMPNetConfig(attentional_fusion=False)),
    "small": Preset(_SMALL, replace(_SHORT, epochs=2, backbone_learning_rate=1e-4)),
    "small-vmamba": Preset(
        replace(_SMALL, backbone=RankerConfig().backbone),
        replace(_SHORT, epochs=3, backbone_learning_rate=3e-4),
    ),
}
