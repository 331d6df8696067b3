"""A split decoded once and kept in memory, ready to be batched."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.training.aescrop.gaic import Example, read_crops
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.aescrop.targets import Targets, pad_targets
from fastcrop.training.jitter import jitter_colours
from fastcrop.training.photos import normalise, read_photo, square_pixels
from fastcrop.training.saliency import spectral_saliency

_FAULTS_SHOWN = 10


class CropData:
    """Reads every file at once, and raises one error that names the faulty ones."""

    def __init__(self, examples: Sequence[Example], config: AesCropConfig) -> None:
        self.examples = examples
        size, cells = config.image_size, -(-config.image_size // config.backbone.stride)
        self.pixels = torch.empty(len(examples), size, size, 3, dtype=torch.uint8)
        # The network only reads a map's means over its grid.
        self.saliency = torch.empty(len(examples), 1, cells, cells) if config.prior == "saliency" else None
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            results = list(pool.map(self._read, range(len(examples))))
        if faults := [result for result in results if isinstance(result, str)]:
            count = f"{len(faults)} of {len(examples)} photographs cannot be used:\n" if faults[1:] else ""
            raise ValueError(count + "\n".join(faults[:_FAULTS_SHOWN]))
        self.targets = pad_targets([result for result in results if isinstance(result, Tensor)])

    def _read(self, index: int) -> Tensor | str:
        """Fill one photograph's place; returns its crops, or what is wrong with it."""
        try:
            photo = read_photo(self.examples[index].photo)
            crops = read_crops(self.examples[index].labels, *photo.size)
        except (ValueError, OSError) as error:
            return str(error)
        self.pixels[index] = square_pixels(photo, self.pixels.shape[1])
        if self.saliency is not None:
            self.saliency[index] = F.adaptive_avg_pool2d(spectral_saliency(photo), self.saliency.shape[-1])
        return crops

    def __len__(self) -> int:
        return len(self.examples)

    def batch(
        self, indices: Tensor, device: torch.device, *, jitter: bool = False
    ) -> tuple[Tensor, Tensor | None, Targets]:
        """Images, saliency maps and targets on `device`. Pixels travel as bytes."""
        pixels = self.pixels[indices].to(device, non_blocking=True)
        saliency = None if self.saliency is None else self.saliency[indices].to(device, non_blocking=True)
        images = normalise(jitter_colours(pixels) if jitter else pixels)
        return images, saliency, self.targets.select(indices, device)
