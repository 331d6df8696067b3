"""Learning to rank a photograph's crops."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor


def standardised(opinions: Tensor) -> Tensor:
    """Mean opinion scores, from 1 to 5, spread about 0."""
    return (opinions - 3) / 0.75


def ranking_loss(scores: Tensor, wanted: Tensor) -> Tensor:
    """One value a photograph, from (batch, crops) scores. `wanted` is -inf for padding."""
    rated = wanted.isfinite()
    share = rated / rated.sum(1, keepdim=True)
    errors = torch.where(rated, scores - wanted, 0)
    offset = (share * errors).sum(1, keepdim=True)  # shared by all its crops, so it matters little
    spread = (share * F.smooth_l1_loss(errors, offset.expand_as(errors), reduction="none")).sum(1)
    # A softmax over the crops stresses the best few, which are all that a user sees.
    chosen = (2 * scores).masked_fill(~rated, -1e4).log_softmax(1)
    return spread + 0.1 * offset[:, 0] ** 2 - 0.2 * ((3 * wanted).softmax(1) * chosen).sum(1)


def weighted_losses(
    terms: Mapping[str, Tensor], weights: Mapping[str, float], examples: Tensor
) -> dict[str, Tensor]:
    """The means of terms with a value for each photograph, and their weighted sum as the "loss"."""
    means = {name: term.sum() / examples for name, term in terms.items()}
    return {"loss": torch.stack([weights[name] * mean for name, mean in means.items()]).sum(), **means}
