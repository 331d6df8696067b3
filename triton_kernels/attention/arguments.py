"""What each of attention's backends is given. This module needs no Triton."""

from typing import NamedTuple

from torch import Tensor


class Dropout(NamedTuple):
    """A weight whose signed 16-bit sample reaches `threshold` is kept, and multiplied by `gain`."""

    seed: Tensor
    threshold: int
    gain: float


class Attention(NamedTuple):
    """One call. Its tensors have any strides, and none is empty.

    Forward fills `out` and `stats`. The latter holds each row's `shift` and `log_sum`, both in base e and
    both 0 for a row with no key, such that

        weight = exp((logit - shift) - log_sum),   where logit = q·k * scale + log prior.

    The row's largest logit will do as its shift. The two are kept apart because a shift such as -1e9
    would absorb the other.
    """

    q: Tensor  # (batch, heads, queries, size)
    k: Tensor  # (batch, heads, keys, size)
    v: Tensor  # (batch, heads, keys, value size)
    bias: Tensor | None  # broadcast to (batch, heads, queries, keys)
    is_log: bool  # whether `bias` is the prior's logarithm, rather than the prior
    scale: float
    dropout: Dropout | None
    out: Tensor  # (batch, heads, queries, value size)
    stats: Tensor  # (batch, heads, queries, 2), contiguous and at least fp32

    @property
    def bias_rows(self) -> int:
        """1, unless the bias differs between queries."""
        return 1 if self.bias is None else self.bias.shape[2]


class Gradients(NamedTuple):
    """Backward reads `d_out` and fills the next three. It returns the bias's, in a shape that sums to it."""

    d_out: Tensor
    dq: Tensor
    dk: Tensor
    dv: Tensor
    needs_d_bias: bool
