"""The dropout mask; `fastcrop.ops.attention.dropout` makes the same one in PyTorch."""

import triton
import triton.language as tl

_ROUNDS = tl.constexpr(7)


@triton.jit
def kept(
    seed: tl.tensor,
    threshold: tl.tensor,
    head: tl.tuple,
    rows: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Which weights of a (rows, KEYS) tile survive; `first_key` is a multiple of KEYS.

    One Philox call serves eight weights, with 16 bits each: the eight that one thread holds of a
    group of 32 keys in a tensor core's result, so that no bits move between threads.
    """
    ROWS: tl.constexpr = rows.shape[0]
    GROUPS: tl.constexpr = (KEYS + 31) // 32
    counters = first_key // 32 * 4 + tl.arange(0, 4 * GROUPS)[None, :]
    w0, w1, w2, w3 = tl.philox(
        seed, counters, rows[:, None], head[1].to(tl.int32), head[0].to(tl.int32), _ROUNDS
    )
    if KEYS <= 16:
        first_half = first_key % 32 < 16
        low, high = tl.where(first_half, w0, w2), tl.where(first_half, w1, w3)
        words = tl.join(low, high) if KEYS == 16 else tl.where(first_key % 16 == 0, low, high)
    else:
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    halves = tl.join(words << 16, words).to(tl.int32, bitcast=True)
    by_key = tl.permute(tl.reshape(halves, (ROWS, GROUPS, 4, KEYS // GROUPS // 8, 2)), (0, 1, 3, 2, 4))
    return tl.reshape(by_key, (ROWS, KEYS)) >= threshold << 16
