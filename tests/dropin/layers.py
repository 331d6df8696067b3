"""Stand-ins for other projects' SS2D layers, on the one-dimensional scan."""

import torch
import torch.nn.functional as F
from torch import nn

from fastcrop.dropin.vmamba import cross_merge_fn, cross_scan_fn, selective_scan_fn


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class SS2D(nn.Module):
    """Channels last and gated, as in VM-UNet. Every direction starts alike, and every bias at zero."""

    def __init__(self, width=6, inner=8, rank=2, states=3):
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(width, 2 * inner), nn.Linear(inner, width)
        self.conv2d = nn.Conv2d(inner, inner, 3, padding=1, groups=inner)
        self.act, self.out_norm, self.dropout = nn.SiLU(), nn.LayerNorm(inner), nn.Dropout(0.25)
        self.x_proj_weight = nn.Parameter(torch.randn(rank + 2 * states, inner).repeat(4, 1, 1))
        self.dt_projs_weight = nn.Parameter(torch.randn(inner, rank).repeat(4, 1, 1))
        self.dt_projs_bias = nn.Parameter(torch.zeros(4, inner))
        self.A_logs = nn.Parameter(torch.zeros(4 * inner, states))
        self.Ds = nn.Parameter(torch.ones(4 * inner))

    def projections(self):
        return self.x_proj_weight, self.dt_projs_weight

    def split(self, x):
        return cross_scan_fn(x)

    def scan(self, u, delta, A, B, C, D, bias):
        return selective_scan_fn(u, delta, A, B, C, D, bias)

    def core(self, x):
        u, states = self.split(x), self.A_logs.shape[1]
        x_proj, dt_projs = self.projections()
        low_rank, B, C = (x_proj @ u).tensor_split([-2 * states, -states], dim=2)
        u, delta = u.flatten(1, 2), (dt_projs @ low_rank).flatten(1, 2)
        y = self.scan(u, delta, -self.A_logs.exp(), B, C, self.Ds, self.dt_projs_bias.flatten())
        return cross_merge_fn(y.view(len(x), 4, *x.shape[1:])).view(x.shape)

    def forward(self, x, scale=1.0):
        x, z = self.in_proj(x).chunk(2, dim=-1)
        y = self.core(self.act(self.conv2d(x.movedim(-1, 1))))
        return self.dropout(self.out_proj(self.out_norm(y.movedim(1, -1)) * F.silu(z))) * scale


class LinearProjections(SS2D):
    """As VMamba's single-file model."""

    def __init__(self):
        super().__init__()
        del self.x_proj_weight, self.dt_projs_weight
        self.x_proj, self.dt_projs = nn.Linear(8, 32, bias=False), nn.Linear(2, 32, bias=False)

    def projections(self):
        return self.x_proj(torch.eye(8)).T.reshape(4, 8, 8), self.dt_projs(torch.eye(2)).T.reshape(4, 8, 2)


class Ungated(SS2D):
    """As VMamba's v05: channels first, with its forward stored on the instance."""

    def __init__(self):
        super().__init__()
        self.in_proj, self.out_proj, self.out_norm = nn.Conv2d(6, 8, 1), nn.Conv2d(8, 6, 1), ChannelNorm(8)
        self.forward = self.ungated

    def ungated(self, x, scale=1.0):
        y = self.core(self.act(self.conv2d(self.in_proj(x))))
        return self.dropout(self.out_proj(self.out_norm(y))) * scale


class LowRank(SS2D):
    """As Mamba-YOLO's: channels first around a channels-last norm, and a narrower core."""

    def __init__(self):
        super().__init__()
        self.in_proj, self.out_proj, self.act = nn.Conv2d(6, 20, 1), nn.Conv2d(10, 6, 1), nn.GELU()
        self.conv2d = nn.Sequential(nn.Conv2d(10, 10, 3, padding=1), nn.BatchNorm2d(10))
        self.in_rank, self.out_rank, self.dropout = nn.Conv2d(10, 8, 1), nn.Linear(8, 10), None

    def forward(self, x):
        x, z = self.in_proj(x).chunk(2, dim=1)
        y = self.core(self.in_rank(self.act(self.conv2d(x))))
        y = self.out_rank(self.out_norm(y.movedim(1, -1))).movedim(-1, 1).contiguous()
        return self.out_proj(y * self.act(z))


class Adapter(nn.Module):
    """Shows the base layer's weight, as adapter libraries do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.change = base, nn.Parameter(0.1 * torch.randn_like(base.weight))

    @property
    def weight(self):
        return self.base.weight

    def forward(self, x):
        return torch.func.functional_call(self.base, {"weight": self.weight + self.change}, (x,))
