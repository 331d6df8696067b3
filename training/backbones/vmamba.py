"""The VMamba classifiers of Liu et al. (2024), channels-last, with the authors' parameter names."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from fastcrop.nn.channels_last import Conv2d, Linear, numbered
from fastcrop.nn.fusion import Stream, is_plain, normalise, run_mlp
from fastcrop.nn.ss2d import SS2D
from fastcrop.ops.autocast import device_type, is_autocast_enabled
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.plain_form import autocast_dtype


@dataclass(frozen=True)
class VMambaConfig:
    """The defaults are `vmamba_tiny_s1l8`. Each stage doubles the width and the stride."""

    width: int = 96
    depths: tuple[int, ...] = (2, 2, 8, 2)
    d_state: int = 1
    ssm_ratio: float = 1.0
    forward_type: str = "v05_noz"
    mlp_ratio: float = 4.0  # 0 leaves the MLPs out
    patch_merging: bool = False  # Swin's stem and merging, in place of overlapping convolutions
    drop_path_rate: float = 0.2
    num_classes: int = 1000  # 0 leaves the head out
    residual_in_fp32: bool = True  # under autocast; otherwise the blocks add their branches up in 16 bits

    def __post_init__(self) -> None:
        object.__setattr__(self, "depths", tuple(self.depths))  # JSON gives a list
        if self.width < 2:
            raise ValueError(f"width must be at least 2, got {self.width}")
        if min(self.depths, default=0) < 1:
            raise ValueError(f"depths must give each stage at least one block, got {self.depths}")
        if not 0 <= self.drop_path_rate < 1:
            raise ValueError(f"drop_path_rate must be in [0, 1), got {self.drop_path_rate}")
        for name in ("mlp_ratio", "num_classes"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative, got {getattr(self, name)}")

    @property
    def widths(self) -> list[int]:
        return [self.width * 2**stage for stage in range(len(self.depths))]

    @property
    def stride(self) -> int:
        """Pixels along one cell of the last map."""
        return 2 ** (len(self.depths) + 1)


_S2 = VMambaConfig(ssm_ratio=2.0)
_VANILLA = replace(_S2, d_state=16, forward_type="v0", mlp_ratio=0.0, patch_merging=True)
VARIANTS = {
    "vmamba_tiny_s1l8": VMambaConfig(),
    "vmamba_small_s1l20": VMambaConfig(depths=(2, 2, 20, 2), drop_path_rate=0.3),
    "vmamba_base_s1l20": VMambaConfig(width=128, depths=(2, 2, 20, 2), drop_path_rate=0.5),
    "vmamba_tiny_s2l5": replace(_S2, depths=(2, 2, 5, 2)),
    "vmamba_small_s2l15": replace(_S2, depths=(2, 2, 15, 2), drop_path_rate=0.3),
    "vmamba_base_s2l15": replace(_S2, width=128, depths=(2, 2, 15, 2), drop_path_rate=0.6),
    "vanilla_vmamba_tiny": replace(_VANILLA, depths=(2, 2, 9, 2)),
    "vanilla_vmamba_small": replace(_VANILLA, depths=(2, 2, 27, 2), drop_path_rate=0.3),
    "vanilla_vmamba_base": replace(_VANILLA, width=128, depths=(2, 2, 27, 2), drop_path_rate=0.6),
}


def vmamba_config(description: VMambaConfig | str | Mapping[str, Any]) -> VMambaConfig:
    """A configuration from a variant's name or from its fields."""
    if isinstance(description, str):
        if description not in VARIANTS:
            raise ValueError(f"backbone must be one of {', '.join(VARIANTS)}, got {description!r}")
        return VARIANTS[description]
    return description if isinstance(description, VMambaConfig) else VMambaConfig(**description)


def headless(description: VMambaConfig | str | Mapping[str, Any]) -> VMambaConfig:
    """The same, for the backbone of a model that brings its own head."""
    return replace(vmamba_config(description), num_classes=0)


@dataclass(frozen=True)
class EncoderConfig:
    """Of a model on a VMamba. `backbone` also takes a variant's name or a dict."""

    image_size: int = 512  # what photographs are resized to; the network itself takes any size
    backbone: VMambaConfig = VMambaConfig(num_classes=0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "backbone", headless(self.backbone))
        if self.image_size < 1:
            raise ValueError(f"image_size must be at least 1, got {self.image_size}")


class VMamba(nn.Module):
    """Takes normalised images, (batch, 3, H, W). Its maps are (batch, h, w, channels)."""

    architecture = "vmamba"
    default_config = VMambaConfig()

    def __init__(self, config: VMambaConfig, *, backend: str | None = None) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.patch_embed = _stem(config)
        rates = torch.linspace(0, config.drop_path_rate, sum(config.depths), device="cpu")
        self.layers = nn.ModuleList(
            _Stage(config, width, stage_rates.tolist(), backend)
            for width, stage_rates in zip(config.widths, rates.split(config.depths), strict=True)
        )
        self.classifier = _Classifier(config.widths[-1], config.num_classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)  # VMamba truncates, but at 100 deviations
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Each stage's output, at strides 4, 8, 16 and so on."""
        x, maps = self._embed(images), []
        for stage in self.layers:
            features, x = stage(x)
            maps.append(features)
        return maps

    def forward_features(self, images: Tensor) -> Tensor:
        """The last map after the final norm: what the head averages."""
        x = self._embed(images)
        for stage in self.layers:
            x = stage.advance(x) if is_plain(stage, _Stage) else stage(x)[1]
        return normalise(self.classifier.norm, x, _wide_dtype(x), self.backend)

    def forward(self, images: Tensor) -> Tensor:
        """Logits, or the averaged features if there is no head."""
        return self.classifier.head(self.forward_features(images).mean((1, 2)))

    def _embed(self, images: Tensor) -> Tensor:
        check_tensor("images", images, ("batch", 3, "H", "W"))
        pixels = images.permute(0, 2, 3, 1).to(autocast_dtype(images), memory_format=torch.contiguous_format)
        return _through(self.patch_embed, pixels.contiguous(), self.backend)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[prefix + current_name(key.removeprefix(prefix))] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


_EARLY_NAMES = {
    r"^patch_embed\.proj\.": "patch_embed.0.",
    r"^patch_embed\.norm\.": "patch_embed.2.",
    r"\.ln_1\.": ".norm.",
    r"\.self_attention\.": ".op.",
    r"^(norm|head)\.": r"classifier.\1.",
}


def current_name(key: str) -> str:
    """Today's name for a key of the authors' early checkpoints."""
    for pattern, replacement in _EARLY_NAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _stem(config: VMambaConfig) -> nn.Module:
    width, half = config.width, config.width // 2
    if config.patch_merging:
        return numbered({0: Conv2d(3, width, 4, stride=4), 2: nn.LayerNorm(width)})
    first, second = _halving(3, half), _halving(half, width)
    return numbered({0: first, 2: nn.LayerNorm(half), 4: nn.GELU(), 5: second, 7: nn.LayerNorm(width)})


def _halving(inputs: int, outputs: int) -> nn.Module:
    return Conv2d(inputs, outputs, 3, stride=2, padding=1)


def _wide_dtype(x: Tensor) -> torch.dtype:
    """What a GPU's LayerNorm returns for x."""
    return torch.promote_types(x.dtype, torch.float32) if is_autocast_enabled(device_type(x)) else x.dtype


def _stream_dtype(config: VMambaConfig, x: Tensor) -> torch.dtype:
    return _wide_dtype(x) if config.residual_in_fp32 else autocast_dtype(x)


def _through(layers: nn.Module, x: Tensor, backend: str | None) -> Tensor:
    """layers(x), with the fused norm."""
    for layer in layers if is_plain(layers, nn.Sequential) else [layers]:
        x = normalise(layer, x, None, backend)
    return x


class _Stage(nn.Module):
    def __init__(self, config: VMambaConfig, width: int, rates: list[float], backend: str | None) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.blocks = nn.Sequential(*(_Block(config, width, rate, backend) for rate in rates))
        self.downsample: nn.Module
        if width == config.widths[-1]:
            self.downsample = nn.Identity()
        elif config.patch_merging:
            self.downsample = _PatchMerging(width, backend)
        else:
            self.downsample = numbered({1: _halving(width, 2 * width), 3: nn.LayerNorm(2 * width)})

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """This stage's map, and the next stage's input."""
        x = self._run_blocks(x, _stream_dtype(self.config, x))
        return x, _through(self.downsample, x, self.backend)

    def advance(self, x: Tensor) -> Tensor:
        """The next stage's input alone. A map that only a convolution reads is written in its dtype."""
        convolves = isinstance(self.downsample, nn.Sequential)
        x = self._run_blocks(x, autocast_dtype(x) if convolves else _stream_dtype(self.config, x))
        return _through(self.downsample, x, self.backend)

    def _run_blocks(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if not is_plain(self.blocks, nn.Sequential):
            return self.blocks(x)
        stream = Stream(x)
        for block in self.blocks:
            if is_plain(block, _Block):
                stream = block.extend(stream)
            else:
                stream = Stream(block(stream.total(_stream_dtype(self.config, x), self.backend)))
        return stream.total(dtype, self.backend)


class _Block(nn.Module):
    def __init__(self, config: VMambaConfig, width: int, drop_rate: float, backend: str | None) -> None:
        super().__init__()
        self.config, self.drop_rate, self.backend = config, drop_rate, backend
        self.norm = nn.LayerNorm(width)
        self.op = SS2D(
            width,
            config.d_state,
            config.ssm_ratio,
            conv_bias=False,  # the v0 type has one regardless
            forward_type=config.forward_type,
            backend=backend,
        )
        self.mlp = None
        if hidden := int(config.mlp_ratio * width):
            self.norm2 = nn.LayerNorm(width)
            layers = OrderedDict(fc1=Linear(width, hidden), act=nn.GELU(), fc2=Linear(hidden, width))
            self.mlp = nn.Sequential(layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.extend(Stream(x)).total(_stream_dtype(self.config, x), self.backend)

    def extend(self, stream: Stream) -> Stream:
        dtype = _stream_dtype(self.config, stream.x)
        y, x = stream.normalised(self.norm, dtype, self.backend)
        stream = self._branch(x, self.op(y))
        if self.mlp is None:
            return stream
        y, x = stream.normalised(self.norm2, dtype, self.backend)
        return self._branch(x, run_mlp(self.mlp, y, self.backend))

    def _branch(self, x: Tensor, branch: Tensor) -> Stream:
        """With stochastic depth: in training, some images skip the branch."""
        if not self.training or self.drop_rate == 0:
            return Stream(x, branch)
        return Stream(x, branch, F.dropout(x.new_ones(x.shape[0], dtype=_wide_dtype(x)), self.drop_rate))


class _PatchMerging(nn.Module):
    def __init__(self, width: int, backend: str | None) -> None:
        super().__init__()
        self.backend = backend
        self.reduction = Linear(4 * width, 2 * width, bias=False)
        self.norm = nn.LayerNorm(4 * width)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] % 2 or x.shape[2] % 2:
            x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        x = rearrange(x, "b (h i) (w j) c -> b h w (j i c)", i=2, j=2)
        return self.reduction(normalise(self.norm, x, None, self.backend))


class _Classifier(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.head = Linear(width, classes) if classes else nn.Identity()
