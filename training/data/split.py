"""A dataset's examples, as the trainer and the metrics take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fastcrop.training.data.cache import Photos

Batch = dict[str, Tensor]


@dataclass
class Split:
    """Examples of one shape. `labels` and `counts` are CPU tensors with a row for each."""

    names: Sequence[str]
    photos: Sequence[Photos] = ()
    labels: Mapping[str, Tensor] = field(default_factory=dict)
    counts: Mapping[str, Tensor] = field(default_factory=dict)  # what losses are divided by, once summed

    def __len__(self) -> int:
        return len(self.names)

    def batch(self, indices: Tensor, *, cached: bool = True) -> Batch:
        """The labels and the photographs' tensors of those examples, on the CPU."""
        batch = {name: tensor[indices] for name, tensor in self.labels.items()}
        for photos in self.photos:
            batch |= photos.batch(indices, cached=cached)
        return batch
