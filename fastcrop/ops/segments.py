"""How the CUDA scans cut their sequences into segments; see csrc/cuda/segments.h."""

from ctypes import c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor

from fastcrop.ops.native import struct

Segments = struct(
    (c_int64, "sequences"),
    (c_int, "channels states count steps A_count"),
    (c_void_p, "A spans h m last_m d_parameters"),
)

_MOST = 128  # their summaries are chained one after another


def cut(sequences: int, length: int, unit: int, wanted: int, A: Tensor, tables: str) -> dict[str, Any]:
    """The fields of about `wanted` segments a sequence, each a multiple of `unit` steps long.

    A is (kinds of sequence, channels, states). `tables` names the scratch memory that the pass needs.
    """
    kinds, channels, states = A.shape
    steps = unit * -(-length // (unit * min(max(wanted, 1), _MOST)))
    count = -(-length // steps)
    rows = {"spans": 1, "h": states, "m": states, "d_parameters": states + 2}
    return dict(
        sequences=sequences,
        channels=channels,
        states=states,
        count=count,
        steps=steps,
        A_count=kinds,
        A=A.mT.contiguous(),
        **{name: A.new_empty(sequences, count, rows[name], channels) for name in ["spans", *tables.split()]},
    )


def parameter_gradients(segments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """dA, dD and the step bias's gradient after backward, each with A's first two dimensions."""
    totals = segments["d_parameters"].unflatten(0, (-1, segments["A_count"])).sum((0, 2))
    return totals[:, :-2].mT, totals[:, -2], totals[:, -1]
