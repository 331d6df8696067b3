"""The assignment by SciPy, on the host. On a GPU this waits for the device."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def forward(cost: Tensor, valid: Tensor, matches: Tensor) -> None:
    solved = matches.cpu().numpy()
    for problem, real, answer in zip(cost.cpu().numpy(), valid.cpu().numpy(), solved, strict=True):
        targets = np.flatnonzero(real)
        queries, chosen = linear_sum_assignment(problem[:, targets])
        answer[queries] = targets[chosen]
    matches.copy_(torch.from_numpy(solved))
