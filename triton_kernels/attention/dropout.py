"""The dropout mask; `fastcrop.ops.attention.dropout` makes the same one in PyTorch."""

import triton
import triton.language as tl

_ROUNDS = tl.constexpr(7)


@triton.jit
def kept(seed, threshold, head, rows, first_key, KEYS: tl.constexpr):
    """Which weights of a (rows, KEYS) tile survive; `first_key` and KEYS are multiples of 32.

    One Philox call serves eight weights, with 16 bits each: the eight that one thread holds of 32
    keys in a tensor core's result.
    """
    ROWS: tl.constexpr = rows.shape[0]
    counters = first_key // 8 + tl.arange(0, KEYS // 8)[None, :]
    w0, w1, w2, w3 = tl.philox(
        seed, counters, rows[:, None], head[1].to(tl.int32), head[0].to(tl.int32), _ROUNDS
    )
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    halves = tl.join(words << 16, words).to(tl.int32, bitcast=True)
    keep = tl.reshape(halves >= threshold << 16, (ROWS, KEYS // 32, 4, 4, 2))
    return tl.reshape(tl.permute(keep, (0, 1, 3, 2, 4)), (ROWS, KEYS))
