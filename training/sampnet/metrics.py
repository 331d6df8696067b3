"""The paper's measures of predicted scores."""

from torch import Tensor

from fastcrop.training.data.cadb import Labels
from fastcrop.training.evaluation.correlation import correlation, rank_correlation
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
