"""The network of Zhang, Niu and Zhang (2021), with the state dict of their code."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.nn.channels_last import numbered
from fastcrop.ops.checks import check_tensor
from fastcrop.training.backbones.batch_norm import BatchNorm2d
from fastcrop.training.backbones.resnet import ResNet18
from fastcrop.training.backbones.vmamba import VARIANTS, VMamba, VMambaConfig, headless
from fastcrop.training.data.cadb import LEVELS
from fastcrop.training.sampnet.patterns import PAPER_PATTERNS, PATTERNS, SALIENCY_SIDE
from fastcrop.training.sampnet.pooling import GlobalPooling, PatternPooling, pool_saliency

RESNET = "resnet18"
ATTRIBUTES = ("rule_of_thirds", "balancing_elements", "depth_of_field", "object", "symmetry", "repetition")
_FULL_SALIENCY = (4 * SALIENCY_SIDE,) * 2


@dataclass(frozen=True)
class SAMPNetConfig:
    """The defaults are the paper's. `backbone` also takes a name, or a dict of VMamba's options."""

    image_size: int = 224  # what photographs are resized to; the network itself takes any size
    backbone: VMambaConfig | None = None  # None is ResNet-18
    width: int = 512  # of the pooled vector; saliency doubles it
    patterns: tuple[str, ...] = PAPER_PATTERNS  # none averages the whole map
    pattern_weights: bool = True
    saliency: bool = True
    attributes: bool = True
    attentional_fusion: bool = True
    scales: tuple[float, ...] = (1.0,)  # an image pyramid, in place of the patterns
    dropout: float = 0.5

    def __post_init__(self) -> None:
        if isinstance(self.backbone, str) and self.backbone not in (names := (RESNET, *VARIANTS)):
            raise ValueError(f"backbone must be one of {', '.join(names)}, got {self.backbone!r}")
        if self.backbone is None or self.backbone == RESNET:
            object.__setattr__(self, "backbone", None)
        else:
            object.__setattr__(self, "backbone", headless(self.backbone))
        object.__setattr__(self, "patterns", tuple(self.patterns))  # JSON gives lists
        object.__setattr__(self, "scales", tuple(self.scales))
        object.__setattr__(self, "pattern_weights", self.pattern_weights and bool(self.patterns))
        object.__setattr__(self, "attentional_fusion", self.attentional_fusion and self.attributes)
        if len(PATTERNS.keys() & set(self.patterns)) != len(self.patterns):
            raise ValueError(f"patterns must be distinct, from {', '.join(PATTERNS)}, got {self.patterns}")
        if not self.scales or not all(0 < scale <= 1 for scale in self.scales):
            raise ValueError(f"scales must be one or more numbers in (0, 1], got {self.scales}")
        if self.patterns and self.scales != (1,):
            raise ValueError(f"scales replace the patterns: give patterns=() with scales={self.scales}")
        if not 32 <= self.image_size <= 2048:
            raise ValueError(f"image_size must be from 32 to 2048, got {self.image_size}")
        if not 2 <= self.width <= 4096:
            raise ValueError(f"width must be from 2 to 4096, got {self.width}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), got {self.dropout}")


class Assessment(NamedTuple):
    """What an option leaves out is None."""

    pattern_logits: Tensor | None  # (batch, patterns)
    attributes: Tensor | None  # (batch, 6)
    distribution: Tensor  # (batch, 5): the share of raters who would give each score, from 1 to 5


def mean_score(distribution: Tensor) -> Tensor:
    return (distribution * torch.arange(1, LEVELS + 1, device=distribution.device)).sum(-1)


class SAMPNet(nn.Module):
    architecture = "sampnet"
    default_config = SAMPNetConfig()

    def __init__(self, config: SAMPNetConfig, *, backend: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.backbone: nn.Module
        if config.backbone is not None:
            self.backbone, channels = VMamba(config.backbone, backend=backend), config.backbone.widths[-1]
            # As ResNet ends. The head has no biases, and would otherwise turn these features into constants.
            self.feature_norm = nn.Sequential(BatchNorm2d(channels), nn.ReLU())
        else:  # the authors number its layers
            self.backbone, channels = nn.Sequential(*ResNet18()), ResNet18.channels

        self.dropout = nn.Dropout(config.dropout)
        size = config.width * (2 if config.saliency else 1)
        self.pattern_module: nn.Module
        if config.patterns:
            self.pattern_module = PatternPooling(
                config.patterns, channels, size, saliency=config.saliency, dropout=config.dropout
            )
        elif config.saliency:
            self.pattern_module = GlobalPooling(channels * len(config.scales), size, config.dropout)
        else:
            size = channels * len(config.scales)
        if config.pattern_weights:
            self.pattern_weight_layer = numbered({3: _linear(channels, len(config.patterns))})

        def hidden(outputs: int) -> nn.Sequential:
            return nn.Sequential(_linear(size, outputs), nn.ReLU(), nn.Dropout(config.dropout))

        if config.attributes:
            self.att_feature_layer = hidden(size // 2)
            self.att_pred_layer = nn.Sequential(_linear(size // 2, len(ATTRIBUTES)))
            self.com_feature_layer = hidden(size - size // 2)
        if config.attentional_fusion:
            self.alpha_predict_layer = nn.Sequential(_linear(size, 2), nn.Sigmoid())
        self.com_pred_layer = nn.Sequential(
            *hidden(size), _linear(size, config.width), nn.ReLU(), _linear(config.width, LEVELS)
        )

    def forward(self, image: Tensor, saliency: Tensor | None = None) -> Assessment:
        """`image` is (batch, 3, H, W), normalised; `saliency` is (batch, 1, 224, 224), or already pooled."""
        check_tensor("image", image, ("batch", 3, "H", "W"))
        saliency = self._pooled(saliency, image) if self.config.saliency else None
        vector, pattern_logits = self._pool(image, saliency)
        attributes = None
        if self.config.attributes:
            halves = [self.att_feature_layer(vector), self.com_feature_layer(vector)]
            attributes, vector = self.att_pred_layer(halves[0]), torch.cat(halves, dim=1)
            if self.config.attentional_fusion:
                gates = self.alpha_predict_layer(vector)
                vector = torch.cat([gates[:, :1] * halves[0], gates[:, 1:] * halves[1]], dim=1)
        logits = self.com_pred_layer(vector)
        distribution = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return Assessment(pattern_logits, attributes, distribution)

    def _pool(self, image: Tensor, saliency: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The vector that describes the photograph, and the pattern logits."""
        if not self.config.patterns:
            means = [self._features(_scaled(image, scale)).mean((2, 3)) for scale in self.config.scales]
            averaged = self.dropout(torch.cat(means, dim=1))
            return averaged if saliency is None else self.pattern_module(averaged, saliency), None
        features = self._features(image)
        vectors = self.pattern_module(features, saliency)
        if not self.config.pattern_weights:
            return vectors.sum(1), None
        logits = self.pattern_weight_layer(self.dropout(features.mean((2, 3))))
        return (logits.softmax(1)[..., None] * vectors).sum(1), logits

    def _features(self, image: Tensor) -> Tensor:
        if isinstance(self.backbone, VMamba):
            return self.feature_norm(self.backbone.forward_features(image).permute(0, 3, 1, 2))
        return self.backbone(image.contiguous(memory_format=torch.channels_last))

    @staticmethod
    def _pooled(saliency: Tensor | None, image: Tensor) -> Tensor:
        if saliency is None:
            raise ValueError("saliency is needed: this model reads each photograph's saliency map")
        check_tensor("saliency", saliency, (image.shape[0], 1, "h", "w"), device=image.device)
        if saliency.shape[2:] == _FULL_SALIENCY:
            return pool_saliency(saliency)
        if saliency.shape[2:] != (SALIENCY_SIDE, SALIENCY_SIDE):
            raise ValueError(f"saliency must be 224x224, or pooled to 56x56, got {tuple(saliency.shape)}")
        return saliency


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _scaled(image: Tensor, scale: float) -> Tensor:
    return image if scale == 1 else F.interpolate(image, scale_factor=scale, mode="bilinear", antialias=True)
