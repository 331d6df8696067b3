"""How well two lists of scores agree. A constant orders nothing, and is given 0."""

from torch import Tensor

from fastcrop.training.runtime.extras import import_extra


def correlation(first: Tensor, second: Tensor) -> float:
    return _statistic("pearsonr", first, second)


def rank_correlation(first: Tensor, second: Tensor) -> float:
    return _statistic("spearmanr", first, second)


def _statistic(name: str, first: Tensor, second: Tensor) -> float:
    if first.min() == first.max() or second.min() == second.max():
        return 0.0
    return float(
        getattr(import_extra("scipy.stats"), name)(first.double().numpy(), second.double().numpy()).statistic
    )
