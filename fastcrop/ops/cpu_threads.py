"""Sharing a CPU scan out among torch's threads."""

import math

import torch

BLOCK = 16  # channels that advance together: kBlock in csrc/cpu/chunk.h


def share_out(sequences: int, channels: int) -> tuple[int, int]:
    """Into how many parts to split each sequence's channels, and how many workers take those.

    Every part adds a partial gradient, so it splits only as far as gives each thread an equal share.
    """
    threads, blocks = torch.get_num_threads(), -(-channels // BLOCK)
    parts = 1 if sequences >= 8 * threads else min(threads // math.gcd(sequences, threads), blocks)
    return parts, min(threads, sequences * parts)
