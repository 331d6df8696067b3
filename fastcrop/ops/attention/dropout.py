"""The dropout mask in PyTorch, bit for bit the one that the Triton kernels make.

The mask is a function of the seed and a weight's position alone. So it is never stored, and any
backend can differentiate any other's forward pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDS = 7  # the fewest with which Philox passes BigCrush
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """Stays on the device, so that each replay of a CUDA graph draws another."""
    return torch.randint(2**62, (), device=device)


class Dropout(NamedTuple):
    """A weight whose signed 16-bit sample reaches `threshold` is kept, and multiplied by `gain`."""

    seed: Tensor
    threshold: int
    gain: float

    @classmethod
    def of(cls, seed: Tensor | None, probability: float) -> "Dropout | None":
        if seed is None:
            return None
        threshold = min(round(probability * 2**16), 2**16 - 1) - 2**15
        return cls(seed, threshold, 1 / (1 - probability) if probability < 1 else 0.0)

    def factors(self, rows: Sequence[slice], keys: int, dtype: torch.dtype) -> Tensor:
        """0 or the gain for each weight of `rows`, a block of (batch, heads, queries)."""
        return _samples(self.seed, rows, keys).to(dtype).ge_(self.threshold).mul_(self.gain)


def _samples(seed: Tensor, rows: Sequence[slice], keys: int) -> Tensor:
    groups = -(-keys // 32)
    spans = *rows, slice(0, 4 * groups)
    batch, head, query, counter = (
        torch.arange(span.start, span.stop, device=seed.device).view(-1, *[1] * (3 - dim))
        for dim, span in enumerate(spans)
    )
    shape = len(batch), len(head), len(query), groups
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
