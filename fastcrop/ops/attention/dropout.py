"""The dropout mask in PyTorch, bit for bit the one that every kernel makes.

The mask is a function of the seed and a weight's position alone. So it is never stored, and any
backend can differentiate any other's forward pass.
"""

import torch
from torch import Tensor

from fastcrop.triton_kernels.attention.arguments import Dropout

_ROUNDS = 7  # the fewest with which Philox passes BigCrush
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """Stays on the device, so that each replay of a CUDA graph draws another."""
    return torch.randint(2**62, (), device=device)


def describe_dropout(seed: Tensor | None, probability: float) -> Dropout | None:
    if seed is None:
        return None
    threshold = min(round(probability * 2**16), 2**16 - 1) - 2**15
    return Dropout(seed, threshold, 1 / (1 - probability) if probability < 1 else 0.0)


def dropout_factors(dropout: Dropout | None, weights: Tensor) -> Tensor | float:
    """0 or the gain for each of `weights`, (batch, heads, queries, keys)."""
    if dropout is None:
        return 1.0
    return _samples(dropout.seed, *weights.shape).to(weights.dtype).ge_(dropout.threshold).mul_(dropout.gain)


def _samples(seed: Tensor, images: int, heads: int, queries: int, keys: int) -> Tensor:
    groups = -(-keys // 32)
    batch, head, query, counter = (
        torch.arange(size, device=seed.device).view(-1, *[1] * (3 - dim))
        for dim, size in enumerate((images, heads, queries, 4 * groups))
    )
    shape = images, heads, queries, groups
    words = seed.new_empty(*shape, 4, 4, dtype=torch.int32)
    # Key 32 g + 8 w + 2 t + h takes half h of word w of counter 4 g + t, as tensor cores lay keys out.
    for slot, word in zip(words.unbind(-2), _philox(seed, counter, query, head, batch), strict=True):
        slot.copy_(word.view(*shape, 4))
    return words.flatten(-3).view(torch.int16)[..., :keys]


def _philox(seed: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> tuple[Tensor, ...]:
    """Philox 4x32 on int64 tensors, in which only the low 32 bits count."""
    k0, k1 = seed, seed >> 32
    for _ in range(_ROUNDS):
        p0, p2 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = _mix(p2, c1, k0), p2, _mix(p0, c3, k1), p0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def _mix(product: Tensor, counter: Tensor, key: Tensor) -> Tensor:
    return ((product >> 32) ^ counter).bitwise_xor_(key).bitwise_and_(_LOW)
