"""The paper's measures of predicted scores."""

import torch
from torch import Tensor

from fastcrop.training.extras import import_extra
from fastcrop.training.sampnet.cadb import Labels
from fastcrop.training.sampnet.loss import earth_movers_distance
from fastcrop.training.sampnet.network import mean_score

GOOD_ABOVE = 2.6


def score_metrics(distributions: Tensor, labels: Labels) -> dict[str, float]:
    """For (images, 5) predictions. "emd" has exponent 2, as in the loss, and "accuracy" is in percent."""
    scores, means = mean_score(distributions.double()), labels.means.double()
    return {
        "mse": (scores - means).square().mean().item(),
        "emd": earth_movers_distance(distributions, labels.distributions).mean().item(),
        "emd_1": earth_movers_distance(distributions, labels.distributions, exponent=1).mean().item(),
        "srcc": rank_correlation(scores, means),
        "lcc": correlation(scores, means),
        # In float32, where a label of exactly 2.6 is not above the threshold.
        "accuracy": 100
        * ((scores.float() > GOOD_ABOVE) == (labels.means > GOOD_ABOVE)).double().mean().item(),
    }


def constant_metrics(training: Labels, labels: Labels) -> dict[str, float]:
    """The figures to beat: the training images' average distribution, for every answer."""
    return score_metrics(training.distributions.mean(0).expand_as(labels.distributions), labels)


def correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's. It is undefined for a constant, which orders nothing and is given 0."""
    if first.min() == first.max() or second.min() == second.max():
        return 0.0
    return torch.corrcoef(torch.stack([first, second]))[0, 1].item()


def rank_correlation(first: Tensor, second: Tensor) -> float:
    """Spearman's, with ties averaged."""
    ranks = import_extra("scipy.stats").rankdata(torch.stack([first, second]).numpy(), axis=1)
    return correlation(*torch.from_numpy(ranks))
