"""SAMP-Net's losses. Shapes are fixed and nothing is read back, so a GPU never waits for the host."""

from torch import Tensor

from fastcrop.training.sampnet.cadb import Labels
from fastcrop.training.sampnet.network import Assessment

ATTRIBUTE_WEIGHT = 0.1
_FLOOR = 1e-15  # keeps the root's gradient finite at a perfect prediction


def earth_movers_distance(predicted: Tensor, true: Tensor, exponent: int = 2) -> Tensor:
    """Between distributions over the scores, (..., 5); one value for each pair."""
    gaps = (predicted - true).cumsum(-1).abs().clamp(min=_FLOOR)
    return gaps.pow(exponent).mean(-1).pow(1 / exponent)


def attribute_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """The sum of each attribute's mean squared error, over the photographs whose label for it is not 0."""
    rated = true != 0
    return (((predicted - true) * rated).square().sum(0) / rated.sum(0).clamp(min=1)).sum()


def score_losses(assessment: Assessment, labels: Labels) -> dict[str, Tensor]:
    """The "loss" to minimise, and its terms."""
    emd = (labels.weights * earth_movers_distance(assessment.distribution, labels.distributions)).mean()
    if assessment.attributes is None:
        return {"loss": emd}
    attributes = attribute_loss(assessment.attributes, labels.attributes)
    return {"loss": emd + ATTRIBUTE_WEIGHT * attributes, "emd": emd, "attributes": attributes}
