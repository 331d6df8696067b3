"""The real projects' model files, each skipped unless its folder is on PYTHONPATH (docs/dropin.md)."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import fastcrop
from tests.numerics import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error::RuntimeWarning")


@pytest.fixture
def load(installed, monkeypatch):
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(installed)}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)

    def load(name, beside=None):
        file = Path(*(beside or name).split(".")).with_suffix(".py")
        if not any((folder / file).exists() for folder in sys.path):
            pytest.skip(f"needs the project that has {file} on PYTHONPATH")
        return importlib.import_module(name)

    return load


def mamba_yolo(load):
    tasks = load("ultralytics.nn.tasks", beside="ultralytics.nn.modules.mamba_yolo")
    config = Path(tasks.__file__).parents[1] / "cfg/models/mamba-yolo/Mamba-YOLO-T.yaml"
    return tasks.DetectionModel(str(config), verbose=False)


MODELS = {
    "VMamba v0": (15, lambda load: load("vmamba", beside="csms6s").vanilla_vmamba_tiny()),
    "VMamba v05": (14, lambda load: load("vmamba", beside="csms6s").vmamba_tiny_s1l8()),
    "VM-UNet": (
        15,
        lambda load: load("models.vmunet.vmunet").VMUNet(depths=[2] * 4, depths_decoder=[2, 2, 2, 1]),
    ),
    "MambaIR": (4, lambda load: load("basicsr.archs.mambair_arch").MambaIR(embed_dim=60, depths=(2, 2))),
    "Mamba-YOLO": (10, mamba_yolo),
}


def results(model, x):
    """The output, and all the parameters' gradients as one vector."""
    torch.manual_seed(1)
    output = model(x)
    output = torch.cat([part.flatten() for part in output]) if isinstance(output, list) else output
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(output, trained, torch.randn(output.shape), materialize_grads=True)
    return output, torch.cat([grad.flatten() for grad in grads])


def assert_same(actual, expected):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < 1e-4 for error in errors), errors


@pytest.mark.parametrize("name", MODELS)
def test_an_unmodified_model_and_its_patch(name, load, monkeypatch):
    layers, make = MODELS[name]
    model = make(load).train()
    x = torch.randn(2, 3, *((12, 20) if name == "MambaIR" else (64, 96)))
    monkeypatch.setenv("FASTCROP_BACKEND", "reference")
    expected = results(model, x)
    monkeypatch.setenv("FASTCROP_BACKEND", "cpu")
    assert_same(results(model, x), expected)

    report = fastcrop.patch(model)
    assert (len(report.fused), report.declined) == (layers, {})
    assert_same(results(model, x), expected)


@pytest.mark.parametrize("channel_first", [False, True])
@pytest.mark.parametrize(
    "forward_type",
    [
        "v01",
        "v3_nozact",
        "v05_oact",
        *(f"v05_on{n}" for n in ("none", "sigmoid", "softmax", "dwconv3", "cnorm")),
    ],
)
def test_vmambas_other_options_are_fused(forward_type, channel_first, load):
    layer = load("vmamba", beside="csms6s").SS2D(
        8, 2, dropout=0.2, forward_type=forward_type, channel_first=channel_first
    )
    assert fastcrop.patch(layer).declined == {}


@pytest.mark.parametrize("forward_type", ["v051d", "v052d", "v052dc", "xv1a", "m0_noz"])
def test_vmambas_different_layers_are_declined(forward_type, load):
    layer = load("vmamba", beside="csms6s").SS2D(16, 4, forward_type=forward_type)
    assert list(fastcrop.patch(layer).declined) == [""]


def test_the_mamba_block(load):
    simple = load("mamba_ssm.modules.mamba_simple")
    block, x = simple.Mamba(8), torch.randn(2, 70, 8)
    actual = results(block, x)
    simple.selective_scan_fn = load("mamba_ssm.ops.selective_scan_interface").selective_scan_ref
    assert_same(actual, results(block, x))
