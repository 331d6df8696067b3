"""The composition patterns, as data.

The unequal halves, the off-centre centre, the dropped diagonals and the overlaps are the authors',
and their checkpoint depends on them.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FEATURE_SIDE = 7
SALIENCY_SIDE = 56


class Pattern(NamedTuple):
    """Cells are in row-major order of `grid`."""

    grid: tuple[int, int]
    regions: NDArray  # (cells, 7, 7): the features that a cell averages
    windows: NDArray  # (cells, values, pixels): a saliency value is the maximum of these in the flat map


def _pattern(grid: tuple[int, int], regions: list[NDArray], windows: list[NDArray]) -> Pattern:
    return Pattern(grid, np.stack(regions), np.stack([cell.reshape(-1, cell.shape[-1]) for cell in windows]))


def _windows(rows: NDArray, columns: NDArray) -> NDArray:
    """A pooled map, (rows, columns, pixels), from the lines that each of its rows and columns covers."""
    pixels = SALIENCY_SIDE * rows[:, None, :, None] + columns[None, :, None, :]
    return pixels.reshape(len(rows), len(columns), -1)


def _shrunk(side: int) -> NDArray:
    """Adaptive max-pooling, to a side for which every window has two lines."""
    lines = (np.arange(side) * SALIENCY_SIDE // side)[:, None] + (0, 1)
    return _windows(lines, lines)


def _blocks(pooled: NDArray, count: int) -> list[NDArray]:
    return [block for band in np.split(pooled, count) for block in np.split(band, count, axis=1)]


def _bands(*spans: tuple[int, int]) -> list[NDArray]:
    """The regions of a square grid whose rows, and columns, have these inclusive spans."""
    return [
        (top <= _ROW) & (bottom >= _ROW) & (left <= _COLUMN) & (right >= _COLUMN)
        for (top, bottom), (left, right) in product(spans, spans)
    ]


def _triangles(side: int) -> list[NDArray]:
    row, column = np.indices((side, side))
    return [column > row, column < row]


def _wedges(side: int) -> list[NDArray]:
    """Left, bottom, top and right."""
    row, column = np.indices((side, side))
    return [
        diagonal & other
        for diagonal in (column <= row, column >= row)
        for other in (row + column <= side - 1, row + column >= side - 1)
    ]


def _diagonal(mirror: Callable[[NDArray], NDArray]) -> Pattern:
    regions = [mirror(region) for region in _triangles(FEATURE_SIDE)]
    return _pattern((2, 1), regions, [mirror(_shrunk(42))[region] for region in _triangles(42)])


def _centre() -> Pattern:
    (inside,) = _bands((1, 4))
    middle = _PIXELS[14:42, 14:42]
    border = np.setdiff1d(_PIXELS, middle).reshape(-1, 3)
    return _pattern((2, 1), [inside, ~inside], [middle.repeat(3, axis=-1), border])


_ROW, _COLUMN = np.indices((FEATURE_SIDE, FEATURE_SIDE))
_LINES = np.arange(SALIENCY_SIDE)[:, None]
_HALVED = (_LINES[::2] + np.arange(-1, 2)).clip(0)  # window 3, stride 2, padding 1
_PIXELS = _windows(_LINES, _LINES)

PATTERNS = {
    "top_bottom": _pattern((2, 1), [_ROW < 3, _ROW >= 3], np.split(_windows(_LINES, _HALVED), 2)),
    "left_right": _pattern((1, 2), [_COLUMN < 3, _COLUMN >= 3], np.split(_windows(_HALVED, _LINES), 2, 1)),
    "diagonal": _diagonal(np.asarray),
    "other_diagonal": _diagonal(np.fliplr),
    "centre": _centre(),
    "quarters": _pattern((2, 2), _bands((0, 3), (3, 6)), _blocks(_PIXELS, 2)),
    "cross": _pattern((2, 2), _wedges(FEATURE_SIDE), [_PIXELS[wedge] for wedge in _wedges(SALIENCY_SIDE)]),
    "thirds": _pattern((3, 3), _bands((0, 2), (2, 4), (4, 6)), _blocks(_shrunk(54), 3)),
    "whole": _pattern((1, 1), _bands((0, 6)), [_windows(_HALVED, _HALVED)]),  # for a spatial pyramid
}
PAPER_PATTERNS = tuple(PATTERNS)[:8]
