"""Training on each backend follows the reference, step for step."""

from functools import cache

import pytest
import torch

from fastcrop.training import create_model
from fastcrop.training.aescrop.loss import crop_losses
from fastcrop.training.data.targets import Targets, pad_targets
from tests.golden import fill
from tests.numerics import assert_all_close
from tests.training.samples import TINY_AESCROP

OPTIONS = TINY_AESCROP | {"backbone": {"width": 8, "depths": (1,)}, "layers": 1, "dropout": 0.0}
CROPS = torch.tensor([[0.1, 0.1, 0.9, 0.8, 4.5], [0.2, 0.0, 0.7, 1.0, 4.0], [0.3, 0.3, 0.8, 0.8, 3.0]])


@cache
def train(backend, device):
    """Each step's loss, and how far the scan's and the attention's weights moved."""
    model = create_model("aescrop", backend=backend, **OPTIONS)
    initial = fill.state_dict({key: value.shape for key, value in model.state_dict().items()})
    model.load_state_dict(initial)
    images, saliency = fill.noise("input", (1, 3, 8, 12)), fill.noise("saliency", (1, 1, 2, 3)).relu()
    targets = Targets(*(tensor.to(device) for tensor in pad_targets([CROPS])))
    # Not Adam, which hides a gradient's scale and magnifies the rounding of one that is truly zero.
    optimizer, losses = torch.optim.SGD(model.to(device).parameters(), lr=0.03), []
    for _ in range(5):
        optimizer.zero_grad()
        with torch.backends.cudnn.flags(allow_tf32=False):
            losses.append(crop_losses(model(images.to(device), saliency.to(device)), targets)["loss"])
            losses[-1].backward()
        optimizer.step()
    watched = "op.in_proj.weight", "op.x_proj_weight", "keys_and_values.weight", "cross_query_spatial.weight"
    moves = {
        key: value.cpu() - initial[key] for key, value in model.state_dict().items() if key.endswith(watched)
    }
    return [loss.item() for loss in losses], moves


@pytest.mark.parametrize("backend", ["cpu", "cuda", pytest.param("triton", marks=pytest.mark.triton)])
def test_same_losses_as_the_reference(backend, device):
    (losses, moves), (expected_losses, expected_moves) = train(backend, device), train("reference", "cpu")
    assert expected_losses[-1] < 0.9 * expected_losses[0]
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert [bool(move.any()) for move in moves.values()] == [True] * 4
    assert_all_close(moves, expected_moves, 1e-3)
