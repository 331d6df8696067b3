"""The network: a VMamba encoder, an attention prior, the decoder and two heads."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.ops.autocast import without_autocast
from fastcrop.ops.checks import check_tensor
from fastcrop.training.aescrop.decoder import Decoder, mlp
from fastcrop.training.aescrop.prior import Grid, composition_prior, saliency_prior
from fastcrop.training.backbones.vmamba import VMamba, VMambaConfig, vmamba_config
from fastcrop.training.crops.model import CropperConfig, Proposals
from fastcrop.training.data.boxes import to_corners
from fastcrop.training.data.coco import COCO_CLASSES
from fastcrop.training.data.kupcp import COMPOSITIONS

MCAB_PRIORS = ("mcab", "mcab-top")  # every class's map, or only the most probable one's
PRIORS = (*MCAB_PRIORS, "saliency", "none")
ANCHORED_PRIORS = ("learnt", "none")
_COMPOSITION_CLASSIFIER = VMambaConfig(num_classes=len(COMPOSITIONS))


@dataclass(frozen=True)
class AesCropConfig(CropperConfig):
    """The defaults are the paper's. `backbone` and `classifier` also take a variant's name or a dict."""

    prior: str = "mcab"
    classifier: VMambaConfig = _COMPOSITION_CLASSIFIER  # only built for MCAB
    width: int = 256
    heads: int = 8
    layers: int = 6
    feedforward: int = 2048
    queries: int = 90
    dropout: float = 0.1
    anchored: bool = False  # candidate boxes stand in for the learnt `queries`: see `AnchoredAesCrop`
    distilled: bool = False  # an anchored model has the heads that only a teacher can train

    def __post_init__(self) -> None:
        classifier = vmamba_config(self.classifier)
        if isinstance(self.classifier, str):
            classifier = replace(classifier, num_classes=_COMPOSITION_CLASSIFIER.num_classes)
        object.__setattr__(self, "classifier", classifier)
        super().__post_init__()
        if self.prior not in (priors := ANCHORED_PRIORS if self.anchored else PRIORS):
            kind = " for an anchored model" if self.anchored else ""
            raise ValueError(f"prior must be one of {', '.join(priors)}{kind}, got {self.prior!r}")
        if self.distilled and not (self.anchored and len(self.backbone.depths) > 1):
            raise ValueError("distilled needs an anchored model whose backbone has two stages or more")
        if classifier.num_classes == 0:
            raise ValueError("classifier must have a head, got num_classes=0")
        for name in ("width", "heads", "layers", "feedforward", "queries"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        if self.width % math.lcm(4, self.heads):
            raise ValueError(f"width must be a multiple of 4 and of heads ({self.heads}), got {self.width}")

    @property
    def saliency_cells(self) -> int | None:
        # The network only reads a saliency map's means over its grid.
        return -(-self.image_size // self.backbone.stride) if self.prior == "saliency" else None


class Predictions(NamedTuple):
    """Every decoder layer's crops, in float32. The last layer's are the model's answer."""

    boxes: Tensor  # (layers, batch, queries, 4): centre x, centre y, width, height, as fractions
    logits: Tensor  # (layers, batch, queries)

    def ranked(self) -> tuple[Tensor, Tensor]:
        """The answer, best first: corners clipped to the image, (batch, queries, 4), and scores in [0, 1]."""
        logits, order = self.logits[-1].sort(dim=1, descending=True, stable=True)
        corners = to_corners(self.boxes[-1]).clamp(0, 1)
        return corners.take_along_dim(order[..., None], dim=1), logits.sigmoid()


class Detections(NamedTuple):
    """Every decoder layer's boxes, as in `Predictions`, with a logit for each class."""

    boxes: Tensor
    logits: Tensor  # (layers, batch, queries, classes)

    def ranked(self, count: int = 100) -> tuple[Tensor, Tensor, Tensor]:
        """The best `count` pairs of a box and a class: clipped corners, scores and classes."""
        pairs, classes = self.logits[-1].flatten(1), self.logits.shape[-1]
        logits, best = pairs.topk(min(count, pairs.shape[1]))
        corners = to_corners(self.boxes[-1]).clamp(0, 1)
        return corners.take_along_dim(best[..., None] // classes, dim=1), logits.sigmoid(), best % classes


class _BoxPredictor(nn.Module):
    """What the detection stage hands to the cropping stage, and a score head."""

    def __init__(self, config: AesCropConfig, classes: int, backend: str | None) -> None:
        if config.anchored:
            raise ValueError("anchored must be false for this model; aescrop_anchored is the anchored one")
        super().__init__()
        self.config = config
        self.backbone = VMamba(config.backbone, backend=backend)
        self.to_memory = nn.Linear(config.backbone.widths[-1], config.width)
        self.decoder = Decoder(
            width=config.width,
            heads=config.heads,
            layers=config.layers,
            feedforward=config.feedforward,
            queries=config.queries,
            dropout=config.dropout,
            backend=backend,
        )
        self.box_head = mlp(config.width, config.width, config.width, 4)
        self.score_head = nn.Linear(config.width, classes)
        for parameter in self.box_head[-1].parameters():
            nn.init.zeros_(parameter)
        nn.init.constant_(self.score_head.bias, -math.log(99))  # every score starts near 0.01

    def _encode(self, images: Tensor) -> Tensor:
        return self.to_memory(self.backbone.forward_features(images))

    def _decode(self, memory: Tensor, prior: Tensor | None) -> Detections:
        states, reference = self.decoder(memory, prior)
        with without_autocast(memory.device):  # an IoU of 0.9 needs finer boxes than bfloat16 holds
            states = states.to(reference.dtype)
            boxes = self.box_head(states) + F.pad(reference, (0, 2))
            return Detections(torch.sigmoid(boxes.float()), self.score_head(states).float())


class Detector(_BoxPredictor):
    """AesCrop as it is pretrained: COCO's classes, and no prior."""

    architecture = "aescrop_detector"
    default_config = AesCropConfig(prior="none")

    def __init__(self, config: AesCropConfig, *, backend: str | None = None) -> None:
        if config.prior != "none":
            raise ValueError(f"prior must be 'none' for the detector, got {config.prior!r}")
        super().__init__(config, COCO_CLASSES, backend)

    def forward(self, images: Tensor) -> Detections:
        return self._decode(self._encode(images), None)


class AesCrop(_BoxPredictor):
    architecture = "aescrop"
    default_config = AesCropConfig()

    def __init__(self, config: AesCropConfig, *, backend: str | None = None) -> None:
        super().__init__(config, 1, backend)
        self.classifier = None
        if config.prior in MCAB_PRIORS:
            self.classifier = VMamba(config.classifier, backend=backend).requires_grad_(False).eval()

    @property
    def importance_label(self) -> str:
        prior = self.config.prior
        return "No prior: saliency" if prior == "none" else f"Attention prior: {prior}"

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.classifier is not None:
            self.classifier.eval()
        return self

    def forward(self, images: Tensor, saliency: Tensor | None = None) -> Predictions:
        """`images` is (batch, 3, H, W), normalised; the saliency prior also needs (batch, 1, h, w) maps."""
        return self._predict(images, saliency)[0]

    def propose(self, images: Tensor, size: Tensor, saliency: Tensor | None = None) -> Proposals:
        predictions, prior = self._predict(images, saliency)
        return Proposals(*predictions.ranked(), prior if self.config.prior in MCAB_PRIORS else None)

    def _predict(self, images: Tensor, saliency: Tensor | None) -> tuple[Predictions, Tensor | None]:
        memory = self._encode(images)
        prior = self.attention_prior(images, saliency, (memory.shape[1], memory.shape[2]))
        boxes, logits = self._decode(memory, prior)
        return Predictions(boxes, logits.squeeze(-1)), prior

    def attention_prior(self, images: Tensor, saliency: Tensor | None, grid: Grid) -> Tensor | None:
        """The weight that cross-attention gives each cell of `grid`: (batch, rows, columns)."""
        if self.config.prior == "saliency":
            if saliency is None:
                raise ValueError("saliency is needed: this model's prior is each photograph's saliency map")
            check_tensor("saliency", saliency, (images.shape[0], 1, "h", "w"), device=images.device)
            return saliency_prior(saliency, grid)
        if saliency is not None:
            raise ValueError(f"saliency was given, but this model's prior is {self.config.prior!r}")
        if self.classifier is None:
            return None
        return composition_prior(self.classifier, images, grid, top_class=self.config.prior == "mcab-top")
