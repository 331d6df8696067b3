"""Running a model over a split, for validation and for testing."""

import torch
from torch import nn

from fastcrop.training.recipe import Batch, Figures, Recipe, Split
from fastcrop.training.runtime import processes
from fastcrop.training.runtime.devices import mixed_precision


def evaluate(recipe: Recipe, model: nn.Module, data: Split, batch_size: int = 16) -> Figures:
    """The recipe's figures, computed on the model's device."""
    return recipe.figures(predict(recipe, model, data, batch_size), data)


@torch.no_grad()
def predict(
    recipe: Recipe, model: nn.Module, data: Split, batch_size: int = 16, *, bf16: bool = True
) -> Batch:
    """Each example's predictions, once and in order, on the CPU. Under torchrun the processes share them."""
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    device, training, parts = next(model.parameters()).device, model.training, []
    model.eval()
    for indices in processes.own_share(torch.arange(len(data))).split(batch_size):
        if len(indices):
            batch = {name: tensor.to(device) for name, tensor in data.batch(indices).items()}
            with mixed_precision(device, enabled=bf16):
                parts.append({name: tensor.cpu() for name, tensor in recipe.predict(model, batch).items()})
    model.train(training)
    return processes.concatenate(parts)


def first_not_finite(predictions: Batch, data: Split) -> str | None:
    """The name of an example whose answer holds a NaN or an infinity."""
    for tensor in predictions.values():
        if len(faulty := tensor.isfinite().reshape(len(data), -1).all(1).logical_not().nonzero()):
            return data.names[int(faulty[0])]
    return None
