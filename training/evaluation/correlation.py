"""How well two lists of scores agree."""

import torch
from torch import Tensor

from fastcrop.training.runtime.extras import import_extra


def correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's. It is undefined for a constant, which orders nothing and is given 0."""
    if first.min() == first.max() or second.min() == second.max():
        return 0.0
    return torch.corrcoef(torch.stack([first, second]))[0, 1].item()


def rank_correlation(first: Tensor, second: Tensor) -> float:
    """Spearman's, with ties averaged."""
    ranks = import_extra("scipy.stats").rankdata(torch.stack([first, second]).numpy(), axis=1)
    return correlation(*torch.from_numpy(ranks))
