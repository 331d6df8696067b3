"""When walking whole sequences beats the portable kernels, which split them."""

from fastcrop.triton_kernels.choice import gpu, tunable


@tunable
def choose_tuned(ss2d: bool, warps_bits: int, length_bits: int) -> list[bool]:
    """Few warps leave the GPU idle, but up to 4,096 steps they still finish sooner than the host launches."""
    guess = 1 << warps_bits > gpu().multiprocessors or length_bits <= 12
    return [guess, not guess]


def is_worthwhile(ss2d: bool, sequences: int, length: int) -> bool:
    return choose_tuned(ss2d, (sequences // 16).bit_length(), (length - 1).bit_length())
