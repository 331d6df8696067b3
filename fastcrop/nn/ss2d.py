"""VMamba's SS2D layer on the fused core."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastcrop.nn.channels_last import Conv2d, Linear, numbered
from fastcrop.nn.fusion import (
    convolve_and_activate,
    is_plain,
    is_plain_norm,
    normalise_in_float32,
    scan_and_norm,
)
from fastcrop.nn.step_size import initialise_step_size
from fastcrop.ops.backends import check_backend
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.ss2d import ss2d

# The base types and "_no32" only pick among VMamba's kernels and precisions.
_FORWARD_TYPE = re.compile(
    r"(?P<vanilla>v0|v0seq)"
    r"|(?:v0[1-5]|v2|v3)(?:_on(?P<norm>none|sigmoid|softmax|dwconv3|cnorm))?"
    r"(?P<nozact>_nozact)?(?P<noz>_noz)?(?P<oact>_oact)?(?:_no32)?"
)


class SS2D(nn.Module):
    """Projection, depthwise convolution, four-direction scan, norm, gate and projection.

    The arguments, initial values and state dict are VMamba's. Maps are (batch, H, W, d_model), or
    (batch, d_model, H, W) with `channel_first`; the work is done channels-last either way.
    `backend` is passed to `fastcrop.ss2d` and the fused operators around it.
    """

    def __init__(
        self,
        d_model: int = 96,
        d_state: int = 16,
        ssm_ratio: float = 2.0,
        dt_rank: int | str = "auto",
        act_layer: Callable[[], nn.Module] = nn.SiLU,
        d_conv: int = 3,
        conv_bias: bool = True,
        dropout: float = 0.0,
        bias: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        initialize: str = "v0",
        forward_type: str = "v2",
        channel_first: bool = False,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        check_backend(backend)
        form = _parse_forward_type(forward_type)
        if form["vanilla"]:  # VMamba ignores these arguments for v0, and its checkpoints rely on that
            act_layer, d_conv, conv_bias, bias, initialize = nn.SiLU, 3, True, False, "v0"
            dt_min, dt_max, dt_init, dt_scale, dt_init_floor = 0.001, 0.1, "random", 1.0, 1e-4
        if d_conv > 1 and d_conv % 2 == 0:
            raise ValueError(f"d_conv must be odd, to keep the map's size, got {d_conv}")

        self.d_model, self.d_state = d_model, d_state
        self.d_inner = inner = int(ssm_ratio * d_model)
        self.dt_rank = rank = math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        sizes = {"d_model": d_model, "d_state": d_state, "ssm_ratio * d_model": inner, "dt_rank": rank}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")
        self.forward_type, self.channel_first, self.backend = forward_type, channel_first, backend
        self.gated, self.gate_is_activated = not form["noz"], not form["nozact"]

        self.in_proj = Linear(d_model, 2 * inner if self.gated else inner, bias=bias)
        self.conv2d = _depthwise(inner, d_conv, conv_bias) if d_conv > 1 else nn.Identity()
        self.act = act_layer()
        self.out_norm = _output_norm(form["norm"], inner)
        self.out_act = nn.GELU() if form["oact"] else nn.Identity()
        self.out_proj = Linear(inner, d_model, bias=bias)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

        self.x_proj_weight = nn.Parameter(torch.empty(4, rank + 2 * d_state, inner))
        self.A_logs = nn.Parameter(torch.zeros(4 * inner, d_state))
        self.Ds = nn.Parameter(torch.ones(4 * inner))
        self.dt_projs_weight = nn.Parameter(torch.empty(4, inner, rank))
        self.dt_projs_bias = nn.Parameter(torch.empty(4, inner))
        nn.init.uniform_(self.x_proj_weight, -(inner**-0.5), inner**-0.5)
        if initialize == "v0":
            step_size = dt_min, dt_max, dt_init, dt_scale, dt_init_floor
            initialise_step_size(self.dt_projs_weight, self.dt_projs_bias, *step_size)
            self.A_logs.detach().copy_(torch.arange(1, d_state + 1).log())
        else:
            self._initialise_simply(initialize)
        for parameter in (self.A_logs, self.Ds):
            parameter._no_weight_decay = True  # type: ignore[attr-defined]

    @torch.no_grad()
    def _initialise_simply(self, initialize: str) -> None:
        if initialize == "v1":
            self.A_logs.normal_()
            self.dt_projs_weight.normal_(std=0.1)
            self.dt_projs_bias.normal_(std=0.1)
        elif initialize == "v2":
            self.dt_projs_weight.uniform_(0, 0.1)
            self.dt_projs_bias.uniform_(0, 0.1)
        else:
            raise ValueError(f"initialize must be 'v0', 'v1' or 'v2', got {initialize!r}")

    def forward(self, x: Tensor) -> Tensor:
        if not self.channel_first:
            check_tensor("x", x, ("batch", "H", "W", self.d_model))
            return self._mix(x)
        check_tensor("x", x, ("batch", self.d_model, "H", "W"))
        return self._mix(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def _mix(self, x: Tensor) -> Tensor:
        x = self.in_proj(x)
        x, z = x.chunk(2, dim=-1) if self.gated else (x, None)
        x = convolve_and_activate(self.conv2d, self.act, x, self.backend)
        silu = self.gate_is_activated
        gates_in_norm = is_plain(self.out_act, nn.Identity) and (not silu or is_plain(self.act, nn.SiLU))
        y = self.out_act(self._scan_and_normalise(x, z if gates_in_norm else None))
        if z is not None and not gates_in_norm:
            y = y * (self.act(z) if silu else z)
        return self.dropout(self.out_proj(y))

    def _scan_and_normalise(self, x: Tensor, gate: Tensor | None) -> Tensor:
        core = self.x_proj_weight, self.dt_projs_weight, self.dt_projs_bias, self.A_logs, self.Ds
        layer, silu, backend = self.out_norm, self.gate_is_activated, self.backend
        if is_plain_norm(layer):
            return scan_and_norm(x, core, layer, gate, silu, backend)
        y = ss2d(x, *core, backend=backend)
        y = (layer(y) if y.dtype == x.dtype else normalise_in_float32(layer, y)).to(x.dtype)
        return y if gate is None else y * (self.act(gate) if silu else gate)

    def extra_repr(self) -> str:
        return f"d_state={self.d_state}, dt_rank={self.dt_rank}, forward_type={self.forward_type!r}"


def _parse_forward_type(forward_type: str) -> re.Match[str]:
    if form := _FORWARD_TYPE.fullmatch(forward_type):
        return form
    raise ValueError(
        f"forward_type {forward_type!r} is not the four-direction scan that fastcrop computes. Use v0, or "
        "one of v01 to v05, v2 and v3 followed by any of these, in order: _onnone, _onsigmoid, _onsoftmax, "
        "_ondwconv3 or _oncnorm; _nozact; _noz; _oact; _no32"
    )


def _depthwise(channels: int, size: int, bias: bool) -> nn.Module:
    return Conv2d(channels, channels, size, padding=size // 2, groups=channels, bias=bias)


class _SpatialSoftmax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2).softmax(1).view_as(x)


def _output_norm(kind: str | None, channels: int) -> nn.Module:
    match kind:
        case "none":
            return nn.Identity()
        case "sigmoid":
            return nn.Sigmoid()
        case "softmax":
            return _SpatialSoftmax()
        case "dwconv3":
            return numbered({1: _depthwise(channels, 3, bias=False)})
        case "cnorm":
            return numbered({0: nn.LayerNorm(channels), 2: _depthwise(channels, 3, bias=False)})
        case _:
            return nn.LayerNorm(channels)
