"""The Mamba block."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.nn.mamba.decoding import InferenceParams, selective_state_update, shift_in
from fastcrop.nn.mamba.inner import mamba_inner_fn, project, split_channels
from fastcrop.nn.step_size import initialise_step_size
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.convolution import causal_conv1d
from fastcrop.ops.selective_scan import selective_scan


class Mamba(nn.Module):
    """Projection, causal convolution, gated selective scan and projection, on (batch, L, d_model).

    The arguments, attributes, initial values and state dict are those of mamba_ssm's `Mamba`.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = inner = int(expand * d_model)
        self.dt_rank = rank = math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.use_fast_path, self.layer_idx, self.activation = use_fast_path, layer_idx, "silu"
        for name in "d_model", "d_state", "d_conv", "d_inner", "dt_rank":
            if (size := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")

        # In mamba_ssm's order, so that a seed gives the same values.
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias=bias, **factory)
        self.conv1d = nn.Conv1d(
            inner, inner, d_conv, padding=d_conv - 1, groups=inner, bias=conv_bias, **factory
        )
        self.act = nn.SiLU()
        self.x_proj = nn.Linear(inner, rank + 2 * d_state, bias=False, **factory)
        self.dt_proj = nn.Linear(rank, inner, **factory)
        initialise_step_size(
            self.dt_proj.weight, self.dt_proj.bias, dt_min, dt_max, dt_init, dt_scale, dt_init_floor
        )
        rates = torch.arange(1, d_state + 1, dtype=torch.float32, device=device)
        self.A_log = nn.Parameter(rates.log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner, device=device))
        self.out_proj = nn.Linear(inner, d_model, bias=bias, **factory)
        # Projects' initialisers and optimisers look for these marks.
        vars(self.dt_proj.bias)["_no_reinit"] = True
        vars(self.A_log)["_no_weight_decay"] = vars(self.D)["_no_weight_decay"] = True

    def forward(self, hidden_states: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        """With `inference_params`, the first call fills the cache, and each later one is a `step`."""
        check_tensor("hidden_states", hidden_states, ("batch", "L", self.d_model))
        cache = None if inference_params is None else self._cache(inference_params, len(hidden_states))
        if cache and inference_params and inference_params.seqlen_offset > 0:
            return self.step(hidden_states, *cache)[0]
        xz = _over_channels(self.in_proj, hidden_states.mT)
        if cache or not self.use_fast_path or not self._has_plain_parts():
            return self._part_by_part(xz, cache)
        return mamba_inner_fn(
            xz,
            self.conv1d.weight,
            self.conv1d.bias,
            self.x_proj.weight,
            self.dt_proj.weight,
            self.out_proj.weight,
            self.out_proj.bias,
            self._decay_rates(),
            D=self.D,
            delta_bias=self.dt_proj.bias,
        )

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output for one more token, (batch, 1, d_model), and the two states, updated in place."""
        check_tensor("hidden_states", hidden_states, ("batch", 1, self.d_model))
        x, z = self.in_proj(hidden_states).mT.chunk(2, dim=1)
        u = self._convolve(shift_in(conv_state, x, self.d_conv))[:, :, -1]
        low_rank, B, C = self.x_proj(u).split([self.dt_rank, self.d_state, self.d_state], dim=1)
        y = selective_state_update(
            ssm_state,
            u,
            self.dt_proj(low_rank),
            self._decay_rates(),
            B,
            C,
            self.D,
            z[:, :, 0],
            dt_softplus=True,
        )
        return self.out_proj(y)[:, None], conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        """Zeroed states for `step`: the latest `d_conv` inputs, and the scan's state."""
        zeros = self.conv1d.weight.new_zeros
        return (
            zeros((batch_size, self.d_inner, self.d_conv), dtype=dtype),
            zeros((batch_size, self.d_inner, self.d_state), dtype=dtype),
        )

    def _cache(self, inference_params: InferenceParams, batch: int) -> tuple[Tensor, Tensor]:
        if self.layer_idx is None:
            raise ValueError("inference_params needs a Mamba that was given a layer_idx")
        caches = inference_params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(batch, inference_params.max_seqlen)
        check_tensor("the cached state", caches[self.layer_idx][1], (batch, self.d_inner, self.d_state))
        return caches[self.layer_idx]

    def _has_plain_parts(self) -> bool:
        projections = self.x_proj, self.dt_proj, self.out_proj
        return _is_plain(self.conv1d, nn.Conv1d) and all(_is_plain(part, nn.Linear) for part in projections)

    def _part_by_part(self, xz: Tensor, cache: tuple[Tensor, Tensor] | None) -> Tensor:
        x, z = split_channels(xz, [self.d_inner] * 2)
        u = self._convolve(x)
        low_rank, B, C = self.x_proj(u.mT).mT.split([self.dt_rank, self.d_state, self.d_state], dim=1)
        delta = _over_channels(self.dt_proj, low_rank)
        y, state = selective_scan(u, delta, self._decay_rates(), B, C, self.D, z, None, True, True)
        if cache:
            shift_in(cache[0].zero_(), x, self.d_conv)
            cache[1].copy_(state.detach())
        return self.out_proj(y.mT)

    def _convolve(self, x: Tensor) -> Tensor:
        if _is_plain(self.conv1d, nn.Conv1d):
            return causal_conv1d(x, self.conv1d.weight.squeeze(1), self.conv1d.bias, silu=True)
        return F.silu(self.conv1d(x)[:, :, : x.shape[2]])

    def _decay_rates(self) -> Tensor:
        return -self.A_log.to(torch.promote_types(self.A_log.dtype, torch.float32)).exp()


def _is_plain(part: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether its parameters say all that it does. Adapters wrap it; pruning sets its weight in a hook."""
    return type(part) is kind and not any(name in vars(part) for name in ("weight", "bias", "forward"))


def _over_channels(linear: nn.Linear, x: Tensor) -> Tensor:
    if not _is_plain(linear, nn.Linear):
        return linear(x.mT).mT
    y = project(linear.weight, x)
    return y if linear.bias is None else y + linear.bias.to(y.dtype)[:, None]
