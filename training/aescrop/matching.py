"""One-to-one assignment of queries to targets."""

import numpy as np
import torch
from torch import Tensor

from fastcrop.training.extras import import_extra

UNMATCHED = -1
_WORST = 1e6


def assign(cost: Tensor, valid: Tensor) -> Tensor:
    """Each query's target in the cheapest assignment, or UNMATCHED.

    Args:
        cost: (..., queries, targets); every leading index is a problem of its own.
        valid: (..., targets), broadcast: False for padding.
    """
    solve = import_extra("scipy.optimize").linear_sum_assignment
    # The solver refuses NaN. Such a step's loss is not finite either, and the trainer skips it.
    cost = cost.nan_to_num(_WORST, _WORST, _WORST)
    # Padding travels inside the cost, so that one transfer serves every layer and image.
    problems = cost.masked_fill(~valid[..., None, :], torch.inf).cpu().numpy()
    matches = np.full(problems.shape[:-1], UNMATCHED, dtype=np.int64)
    for index in np.ndindex(problems.shape[:-2]):
        columns = np.flatnonzero(np.isfinite(problems[index][0]))
        queries, chosen = solve(problems[index][:, columns])
        matches[index][queries] = columns[chosen]
    return torch.from_numpy(matches).to(cost.device, non_blocking=True)
