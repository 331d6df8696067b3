"""Real projects' unmodified model files. Set FASTCROP_TEST_PROJECTS to a folder of their checkouts."""

import importlib
import inspect
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastcrop
from tests.dropin.helpers import forget_projects, operators
from tests.dropin.projects import PROJECTS
from tests.numerics import relative_error

pytestmark = pytest.mark.filterwarnings("ignore", "error::RuntimeWarning")
ROOT = Path(os.environ.get("FASTCROP_TEST_PROJECTS", "projects")).resolve()


@pytest.fixture(autouse=True)
def _offline(installed, monkeypatch):
    settings = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(installed)}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def belongs_to_a_project(module):
    names = getattr(module, "__dict__", {})  # lazy modules would import something for a plain getattr
    places = [names.get("__file__"), *getattr(names.get("__path__"), "_path", ())]
    return any(str(place).startswith(str(ROOT)) for place in places)


@contextmanager
def inside(*folders):
    """As if Python had started in the first folder, with the others installed."""
    if missing := [folder for folder in folders if not (ROOT / folder).is_dir()]:
        pytest.skip(f"needs {missing[0]} in FASTCROP_TEST_PROJECTS, and its requirements on PYTHONPATH")
    with pytest.MonkeyPatch.context() as changes:
        for folder in reversed(folders):
            changes.syspath_prepend(ROOT / folder)
        changes.chdir(ROOT / folders[0])
        changes.setattr(torch.nn.Module, "cuda", lambda module: module)  # their flops() moves a copy there
        try:
            yield changes
        finally:
            forget_projects()
            for name, module in list(sys.modules.items()):
                if belongs_to_a_project(module) or name.startswith(
                    "mmcv"
                ):  # which registers a model only once
                    del sys.modules[name]


def build(project, changes):
    for name in project.stubs:
        changes.setitem(sys.modules, name, ModuleType(name))
    module = importlib.import_module(project.module)
    torch.manual_seed(0)
    model = project.make(module)
    with torch.no_grad():
        for parameter in model.parameters():  # some start at zero, and would hide the scan
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model, [torch.randn(given) if isinstance(given, tuple) else given for given in project.inputs]


def results(model, inputs, **options):
    """The outputs, and all the parameters' gradients, each as one vector."""
    torch.manual_seed(1)
    parts = [
        part
        for part in tree_leaves(model(*inputs, **options))
        if torch.is_tensor(part) and part.requires_grad
    ]
    output = torch.cat([part.flatten() for part in parts])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(output, trained, torch.randn(output.shape), materialize_grads=True)
    return output, torch.cat([grad.flatten() for grad in grads])


def assert_same(actual, expected):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < 1e-4 for error in errors), errors


def flop_count(model, inputs):
    """By the project's own method if it has one; and by fvcore, with the nodes that a handle could name."""
    from fvcore.nn import FlopCountAnalysis

    takes_a_shape = hasattr(model, "flops") and inspect.signature(model.flops).parameters
    own = model.flops(tuple(inputs[0].shape[1:])) if takes_a_shape else None
    model.eval()
    count = FlopCountAnalysis(model, tuple(inputs))
    figures = (
        own,
        count.total(),
        {name: n for name, n in count.unsupported_ops().items() if "PythonOp" in name},
    )
    model.train()
    return figures


def use_their_references(changes):
    """Wherever the project's code has a function beside its `_ref` twin, every module gets the twin."""
    modules = [module for module in list(sys.modules.values()) if belongs_to_a_project(module)]
    twins = {}
    for names in map(vars, modules):
        for stem in "selective_scan", "mamba_inner", "bimamba_inner":
            if f"{stem}_ref" in names and names[f"{stem}_ref"].__module__ == names["__name__"]:
                twins[names.get(f"{stem}_fn")] = names[f"{stem}_ref"]
        if "causal_conv1d_ref" in names:
            twins[names["causal_conv1d_fn"]] = names["causal_conv1d_ref"]
        if "mamba_inner_ref" in names and "mamba_inner_fn_no_out_proj" in names:
            twins[names["mamba_inner_fn_no_out_proj"]] = without_out_proj(names["mamba_inner_ref"])
        if "rms_norm_ref" in names and "RMSNorm" in names and "layer_norm_fn" in names:
            for stem in "layer_norm", "rms_norm":
                twins[names[f"{stem}_fn"]] = without_fp32_option(names[f"{stem}_ref"])
    for module in modules:
        for name, value in list(vars(module).items()):
            if twin := next(
                (twin for function, twin in twins.items() if function and function is value), None
            ):
                changes.setattr(module, name, twin)


def without_out_proj(inner):
    return lambda xz, *args, **kwargs: (
        inner(xz, *args[:4], torch.eye(xz.shape[1] // 2), None, *args[4:], **kwargs).mT
    )


def without_fp32_option(norm):
    return lambda *args, residual_in_fp32, **kwargs: norm(*args, **kwargs)


@pytest.mark.parametrize("name", PROJECTS)
def test_a_model_its_patch_and_its_flops(name):
    project = PROJECTS[name]
    carries_a_fork = any(ROOT.glob(f"{Path(project.folder).parts[0]}/*/mamba_ssm"))
    with inside(project.folder, *[] if carries_a_fork else project.originals) as changes:
        model, inputs = build(project, changes)
        flops = flop_count(model, inputs)
        changes.setenv("FASTCROP_BACKEND", "reference")
        use_their_references(changes)
        expected = results(model, inputs)
    with inside(project.folder) as changes:
        model, inputs = build(project, changes)
        assert flop_count(model, inputs) == flops
        assert_same(results(model, inputs), expected)
        report = fastcrop.patch(model)
        print(report)
        assert len(report.fused) == project.fused
        if report.fused:
            assert_same(results(model, inputs), expected)
            assert flop_count(model, inputs) == flops


@pytest.mark.parametrize(
    "options", [{}, {"bias": True, "conv_bias": False, "dt_init": "constant", "d_conv": 2}]
)
def test_a_seed_gives_mamba_ssms_initial_values(options):
    with inside("mamba"):
        states = []
        for kind in importlib.import_module("mamba_ssm").Mamba, fastcrop.nn.Mamba:
            torch.manual_seed(0)
            states.append(kind(24, **options).state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states)


def test_spatial_mambas_evaluation_agrees_with_its_training():
    with inside("Spatial-Mamba/classification"):
        fusion, x = importlib.import_module("models.spatialmamba").StateFusion(3), torch.randn(2, 3, 7, 13)
        for parameter in fusion.parameters():
            torch.nn.init.normal_(parameter)
        assert relative_error(fusion.eval()(x), fusion.train()(x)) < 1e-5


def test_transformers_mamba(monkeypatch):
    transformers = pytest.importorskip("transformers", reason="needs transformers on PYTHONPATH")
    name, tokens, outcomes = "transformers.models.mamba.modeling_mamba", torch.randint(50, (2, 9)), []
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    for finders in sys.meta_path, sys.meta_path[1:]:  # with fastcrop, and without
        monkeypatch.setattr(sys, "meta_path", finders)
        monkeypatch.delitem(sys.modules, name, raising=False)
        config = transformers.MambaConfig(
            vocab_size=50, hidden_size=16, num_hidden_layers=2, initializer_range=0.5
        )
        torch.manual_seed(0)
        model = importlib.import_module(name).MambaForCausalLM(config)
        ran = operators(model, tokens)
        trained = results(model, [tokens], attention_mask=mask, use_cache=False, return_dict=False)
        text = model.eval().generate(
            tokens, attention_mask=mask, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
        outcomes.append(([*trained, torch.stack(text.logits)], "fastcrop::selective_scan" in ran))
        forget_projects()
    assert_same(outcomes[0][0], outcomes[1][0])
    assert [served for _, served in outcomes] == [True, False]


@pytest.fixture
def vmamba():
    with inside("VMamba/classification/models"):
        yield importlib.import_module("vmamba")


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
def test_vmambas_other_options_are_fused(forward_type, channel_first, vmamba):
    layer = vmamba.SS2D(8, 2, dropout=0.2, forward_type=forward_type, channel_first=channel_first)
    assert fastcrop.patch(layer).declined == {}


@pytest.mark.parametrize("forward_type", ["v051d", "v052d", "v052dc", "xv1a", "m0_noz"])
def test_vmambas_different_layers_are_declined(forward_type, vmamba):
    assert list(fastcrop.patch(vmamba.SS2D(16, 4, forward_type=forward_type)).declined) == [""]
