"""A 3x3 convolution in a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016)."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

# Their B, G and A, which take a 6x6 patch and a filter to the domain of products, and back to a 4x4 tile.
_PATCH = torch.tensor(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
).float()
_FILTER = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TILE = torch.tensor(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
).float()
_FILTER_2D, _TILE_2D = torch.kron(_FILTER, _FILTER), torch.kron(_TILE, _TILE)
_PART = 2**19  # input values a thread at once, so that the copies stay in its cache
# Wider vectors speed up the multiplications that this saves, but not the copies that it adds.
_NARROW_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX2"


def winograd_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d` with padding 1, in float32 on the CPU. The result is channels-last."""
    filters = (_FILTER_2D @ weight.transpose(0, 1).reshape(-1, 9).T).view(36, x.shape[1], -1)
    parts = x.chunk(-(-x.numel() // (_PART * torch.get_num_threads())))
    y = torch.cat([_convolve(part, filters) for part in parts])
    return (y if bias is None else y.add_(bias)).permute(0, 3, 1, 2)


def _convolve(x: Tensor, filters: Tensor) -> Tensor:
    channels, height, width = x.shape[1:]
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    # Gathering whole pixels by number has a much faster backward pass than unfolding the map has.
    numbers = torch.arange(padded.numel() // channels).view(padded.shape[:3]).unfold(1, 6, 4).unfold(2, 6, 4)
    patches = padded.reshape(-1, channels).index_select(0, rearrange(numbers, "b h w i j -> (i j b h w)"))
    patches = _PATCH.expand(6, 6, 6).bmm((_PATCH @ patches.view(6, -1)).view(6, 6, -1))
    products = patches.view(36, -1, channels) @ filters
    tiles = (_TILE_2D @ products.view(36, -1)).view(4, 4, *numbers.shape[:3], -1)
    return rearrange(tiles, "i j b h w c -> b (h i) (w j) c")[:, :height, :width]


class Conv3x3(nn.Conv2d):
    """Stride 1 and padding 1. Uses Winograd's algorithm where that was measured to be faster."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        plain_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.compiler.is_compiling() or not plain_cpu or not _NARROW_VECTORS:
            return super().forward(x)
        # Transforming the filters must be spread over enough pixels.
        if x.numel() < 8 * self.in_channels**2:
            return super().forward(x)
        return winograd_convolution(x, self.weight, self.bias)
