import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fastcrop.nn import SS2D
from tests.golden import fill
from tests.golden.files import TOLERANCE, read_golden
from tests.numerics import assert_all_close, relative_error

OPTION_OUTPUTS, OPTION_CASES = read_golden("ss2d_options")


def filled(case, **options):
    layer = SS2D(**case["kwargs"], **options)
    layer.load_state_dict(fill.state_dict(case["shapes"]))
    return layer, fill.noise("input", case["input_shape"])


@pytest.mark.parametrize("name", ["ss2d_v0", "ss2d_v05_gated", "ss2d_v05_noz"])
def test_output_and_gradients_match_vmamba(name, backend, device):
    expected, case = read_golden(name)
    layer, x = filled(case, backend=backend)
    x = x.to(device).requires_grad_()
    with torch.backends.cudnn.flags(allow_tf32=False):
        output = layer.to(device)(x)
        output.backward(fill.noise("grad_output", output.shape).to(device))
    grads = {f"grad.{key}": parameter.grad for key, parameter in layer.named_parameters()}
    assert_all_close({"output": output, "grad.input": x.grad, **grads}, expected, TOLERANCE)


@pytest.mark.parametrize("name", sorted(OPTION_CASES))
def test_every_type_suffix_and_argument_matches_vmamba(name):
    layer, x = filled(OPTION_CASES[name])
    assert_all_close({name: layer(x)}, {name: OPTION_OUTPUTS[name]}, TOLERANCE)


def test_default_type_is_the_same_layer_as_v05():
    default, v05 = SS2D(8), SS2D(8, forward_type="v05")
    v05.load_state_dict(default.state_dict())
    x = torch.randn(1, 3, 2, 8)
    assert torch.equal(default(x), v05(x))


@pytest.mark.parametrize("kind", ["xv1a", "m0_noz", "v051d", "v052dc", "v0_noz", "v05_oact_noz", ""])
def test_other_layers_are_refused(kind):
    with pytest.raises(ValueError, match=f"forward_type '{kind}' is not"):
        SS2D(forward_type=kind)


@pytest.mark.parametrize(
    ("name", "value"),
    [("d_conv", 4), ("d_state", 0), ("dt_init", "x"), ("dt_min", 0), ("initialize", "v9"), ("backend", "x")],
)
def test_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        SS2D(**{name: value})


def test_map_in_the_wrong_layout_is_refused():
    with pytest.raises(ValueError, match=r"x must have shape \(batch, H, W, 8\)"):
        SS2D(8)(torch.randn(1, 8, 3, 3))


def test_mamba_initialisation():
    layer = SS2D(64, d_state=3, dt_min=0.01, dt_max=1.0, dt_scale=3.0)
    assert torch.allclose(layer.A_logs.exp(), torch.tensor([1.0, 2.0, 3.0]))
    assert layer.Ds.eq(1).all()
    assert layer.A_logs._no_weight_decay
    assert layer.Ds._no_weight_decay
    assert 1.45 < layer.dt_projs_weight.abs().max() <= 1.5
    exponents = F.softplus(layer.dt_projs_bias).log10().flatten()
    assert exponents.quantile(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx([-2, -1, 0], abs=0.15)
    assert SS2D(64, dt_init="constant").dt_projs_weight.eq(0.5).all()


def test_simple_initialisations():
    v1, v2 = SS2D(64, initialize="v1"), SS2D(64, initialize="v2")
    assert v1.A_logs.std().item() == pytest.approx(1, abs=0.05)
    assert v1.dt_projs_bias.std().item() == pytest.approx(0.1, abs=0.02)
    assert v2.A_logs.eq(0).all()
    assert 0 <= v2.dt_projs_weight.min() < v2.dt_projs_weight.max() <= 0.1


@pytest.mark.parametrize("kind", ["v05_noz", "v05_oncnorm"])
@pytest.mark.parametrize("mode", ["autocast", "half"])
def test_float16_sum_reaches_the_norm_without_overflow(kind, mode):
    layer, x = SS2D(8, d_state=1, forward_type=kind), 8 * torch.randn(2, 4, 5, 8)
    layer.Ds.data.fill_(30_000)
    sums = []
    layer.out_norm.register_forward_pre_hook(lambda _, args: sums.append(args[0].abs().max()))
    expected = copy.deepcopy(layer).double()(x.double())
    with torch.autocast("cpu", torch.float16, enabled=mode == "autocast"):
        output = layer(x) if mode == "autocast" else layer.half()(x.half())
    output.sum().backward()
    assert 65_504 < sums[-1] < torch.inf
    assert output.dtype == torch.float16
    assert relative_error(output, expected) < 3e-3
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_compiles_without_a_graph_break(dtype, monkeypatch):
    if torch.__version__ < "2.14":  # it may compile its own convolution, which rounds otherwise
        monkeypatch.setenv("FASTCROP_BACKEND", "reference")
    layer, x = SS2D(8, d_state=1).to(dtype), torch.randn(1, 3, 4, 8, dtype=dtype)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_ungated_layer_never_copies_its_map():
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function.overloadpacket)
            return function(*args, **(kwargs or {}))

    layer, x = SS2D(8, d_state=1, forward_type="v05_noz"), torch.randn(2, 3, 4, 8)
    layer.out_norm.register_forward_pre_hook(lambda _, args: calls.append(args[0].is_contiguous()))
    with Record():
        layer(x)
    assert torch.ops.fastcrop.ss2d in calls
    assert not {torch.ops.aten.clone, torch.ops.aten._to_copy, False} & set(calls)
