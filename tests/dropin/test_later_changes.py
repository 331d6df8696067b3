"""What is done to a layer after `patch` has the effect that it has on the original."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fastcrop
from tests.dropin.helpers import operators, results
from tests.dropin.layers import SS2D, Adapter, LinearProjections
from tests.numerics import TOLERANCE, assert_all_close


class Configurable(LinearProjections):
    def __init__(self):
        super().__init__()
        self.gain, self.offset, self.forward_core = 1.0, None, torch.clone

    def core(self, x):
        y = self.gain * self.forward_core(super().core(x))
        return y if self.offset is None else y + self.offset * x


def adapt(name, layer):
    setattr(layer, name, Adapter(getattr(layer, name)))


def prune_part(name, layer):
    prune.l1_unstructured(getattr(layer, name), "weight", 0.5).weight_orig.data.mul_(2)


# Each change, and whether the layer stays fused.
CHANGES = {
    **{
        f"adapted {name}": (partial(adapt, name), name.endswith("n_proj"))
        for name in ("x_proj", "dt_projs", "in_proj")
    },
    **{
        f"pruned {name}": (partial(prune_part, name), name != "x_proj")
        for name in ("x_proj", "conv2d", "out_norm")
    },
    "pruned Ds": (lambda layer: prune.l1_unstructured(layer, "Ds", 0.5), True),
    "parametrised": (
        lambda layer: parametrize.register_parametrization(layer.x_proj, "weight", nn.Tanh()),
        False,
    ),
    "hooked projection": (lambda layer: layer.dt_projs.register_forward_hook(lambda _, x, y: 2 * y), False),
    "hooked activation": (lambda layer: layer.act.register_forward_hook(lambda _, x, y: 2 * y), False),
    "hooked norm": (lambda layer: layer.out_norm.register_forward_hook(lambda _, x, y: 2 * y), True),
    "new bias": (lambda layer: setattr(layer.x_proj, "bias", nn.Parameter(torch.ones(32))), False),
    "new parameter": (lambda layer: setattr(layer, "offset", nn.Parameter(torch.ones(()))), False),
    "new tensor": (lambda layer: setattr(layer, "offset", torch.ones(8, 1, 1)), False),
    "activation": (lambda layer: setattr(layer, "act", nn.GELU()), False),
    "unused part": (lambda layer: layer.add_module("out_act", nn.Tanh()), False),
    "setting": (lambda layer: setattr(layer, "gain", -1.0), False),
    "function": (lambda layer: setattr(layer, "forward_core", torch.sin), False),
}


@pytest.fixture(scope="module")
def layers():
    torch.manual_seed(0)
    original = Configurable().eval()
    patched = copy.deepcopy(original)
    assert fastcrop.patch(patched).fused
    return original, patched


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_honoured(name, layers):
    (change, stays_fused), (original, patched) = CHANGES[name], copy.deepcopy(layers)
    for layer in original, patched:
        torch.manual_seed(2)
        change(layer)
    x = torch.randn(2, 4, 5, 6)
    assert_all_close(results(patched, x), results(original, x), TOLERANCE[torch.float32])
    assert ("fastcrop::ss2d" in operators(patched, x)) == stays_fused


def test_a_second_patch_tries_a_changed_layer_again(layers, caplog):
    model, x = nn.Sequential(*(copy.deepcopy(layers[1]) for _ in range(2))), torch.randn(1, 3, 3, 6)
    model[0].dropout = nn.Identity()
    adapt("dt_projs", model[1])
    model(x)
    assert "own forward, since its dropout has changed" in caplog.text
    report = fastcrop.patch(model)
    assert (report.fused, list(report.declined)) == (["0"], ["1"])
    assert "fastcrop::ss2d" in operators(model[0], x)
    assert "fastcrop::ss2d" not in operators(model[1], x)


def test_a_hook_that_came_first_is_not_bypassed():
    layer = LinearProjections()
    layer.x_proj.register_forward_hook(lambda *_: None)
    assert "its x_proj has a hook" in fastcrop.patch(layer).declined[""]


def test_a_layer_that_version_0_2_pickled():
    layer, x = SS2D().eval(), torch.randn(1, 3, 3, 6)
    fastcrop.patch(layer)
    del layer._makeup
    stored = pickle.dumps(layer, protocol=2)
    assert all(name in stored for name in (b"dropin.fused_layer\n_blank", b"dropin.fused_layer\nForm"))
    assert "fastcrop::ss2d" in operators(pickle.loads(stored), x)
