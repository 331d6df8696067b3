"""Batch normalisation that takes any batch."""

import torch.nn.functional as F
from torch import Tensor, nn


class BatchNorm2d(nn.BatchNorm2d):
    """A lone 1x1 map has no statistics of its own, so it is normalised by the running ones."""

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == self.num_features:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(x)
