import math

import pytest
import torch
from torch import nn

from fastcrop.training import create_model
from fastcrop.training.trainer.muon import Muon, suits_muon


@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (6, 4, 3, 3)])
def test_steps_match_pytorchs(shape):
    weight = nn.Parameter(torch.randn(shape))
    twin, first = nn.Parameter(weight.detach().flatten(1).clone()), weight.detach().flatten(1).clone()
    ours = Muon([weight], 0.1, weight.device)
    ours.rate.fill_(0.01)
    theirs = torch.optim.Muon([twin], 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        weight.grad = torch.randn(shape)
        twin.grad = weight.grad.flatten(1).clone()
        ours.step(torch.tensor(True))
        theirs.step()
    assert (weight.flatten(1) - twin).norm() < 0.05 * (twin - first).norm()  # theirs iterates in bfloat16


def test_step_that_is_not_finite_changes_nothing():
    weight = nn.Parameter(torch.randn(4, 5))
    muon = Muon([weight], 0.1, weight.device)
    muon.rate.fill_(0.01)
    muon.momenta[weight].normal_()
    before = weight.clone(), muon.momenta[weight].clone()
    weight.grad = torch.full_like(weight, math.nan)
    muon.step(torch.tensor(False))
    torch.testing.assert_close((weight, muon.momenta[weight]), before, rtol=0, atol=0)


def test_only_a_backbones_matrices_suit_it():
    model = create_model("ranker", backbone={"width": 8, "depths": (1,)})
    chosen = [name for name, parameter in model.named_parameters() if suits_muon(name, parameter)]
    assert [name.split(".")[-2] for name in chosen] == ["5", "in_proj", "out_proj", "fc1", "fc2"]
