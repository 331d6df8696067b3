"""SAMP-Net's losses. Shapes are fixed and nothing is read back, so a GPU never waits for the host."""

from torch import Tensor

from fastcrop.training.data.cadb import Labels
from fastcrop.training.sampnet.network import Assessment

ATTRIBUTE_WEIGHT = 0.1
_FLOOR = 1e-15  # keeps the root's gradient finite at a perfect prediction


def earth_movers_distance(predicted: Tensor, true: Tensor, exponent: int = 2) -> Tensor:
    """Between distributions over the scores, (..., 5); one value for each pair."""
    gaps = (predicted - true).cumsum(-1).abs().clamp(min=_FLOOR)
    return gaps.pow(exponent).mean(-1).pow(1 / exponent)


def score_losses(
    assessment: Assessment, labels: Labels, examples: Tensor | None = None, rated: Tensor | None = None
) -> dict[str, Tensor]:
    """The "loss": the mean weighted EMD, plus a share of each attribute's mean squared error where rated.

    For a part of a step, give the whole step's number of `examples`, and of those `rated` for each attribute.
    """
    distances = labels.weights * earth_movers_distance(assessment.distribution, labels.distributions)
    emd = distances.mean() if examples is None else distances.sum() / examples
    if assessment.attributes is None:
        return {"loss": emd}
    errors = ((assessment.attributes - labels.attributes) * labels.rated).square().sum(0)
    attributes = (errors / (labels.rated.sum(0) if rated is None else rated).clamp(min=1)).sum()
    return {"loss": emd + ATTRIBUTE_WEIGHT * attributes, "emd": emd, "attributes": attributes}
