import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import prune

from fastcrop.dropin.stand_ins.fork_functions import bimamba_inner_fn, mamba_inner_fn_no_out_proj
from fastcrop.nn import Mamba
from fastcrop.nn.mamba import InferenceParams, mamba_inner_fn
from fastcrop.nn.mamba.decoding import selective_state_update
from fastcrop.reference.selective_scan import selective_scan as reference_scan
from fastcrop.testing import exact_results, scan_inputs
from tests.dropin.layers import Adapter
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients, relative_error


def by_the_paper(layer, x):
    """Calls every part as a module, in the layer's own dtype."""
    x, z = layer.in_proj(x).mT.chunk(2, dim=1)
    u = F.silu(layer.conv1d(x)[:, :, : x.shape[2]])
    low_rank, B, C = layer.x_proj(u.mT).split([layer.dt_rank, layer.d_state, layer.d_state], dim=2)
    y, _ = reference_scan(
        u, layer.dt_proj(low_rank).mT, -layer.A_log.exp(), B.mT, C.mT, layer.D, z, None, True
    )
    return layer.out_proj(y.mT)


def results(forward, layer, x, dy):
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    output = forward(layer, leaves["x"])
    grads = torch.autograd.grad(output, list(leaves.values()), dy.to(output))
    return {"output": output, **dict(zip(leaves, grads, strict=True))}


def assert_follows_the_paper(layer, x, tolerance=TOLERANCE[torch.float32], forward=Mamba.__call__):
    dy = torch.randn(x.shape)
    actual = results(forward, layer, x, dy)
    assert_all_close(actual, results(by_the_paper, layer.cpu().double(), x.cpu().double(), dy), tolerance)
    return actual["output"]


@settings(max_examples=12)
@given(
    batch=st.integers(1, 3),
    length=st.integers(2, 70),
    options=st.fixed_dictionaries(
        {
            "d_model": st.integers(3, 20),
            "d_state": st.sampled_from([1, 3, 16]),
            "d_conv": st.integers(2, 4),
            "expand": st.sampled_from([1, 1.5, 2]),
            **dict.fromkeys(["bias", "conv_bias", "use_fast_path"], st.booleans()),
        }
    ),
)
def test_output_and_gradients(batch, length, options):
    torch.manual_seed(0)
    assert_follows_the_paper(Mamba(**options), torch.randn(batch, length, options["d_model"]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("use_fast_path", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast, use_fast_path, device):
    layer = Mamba(
        16, bias=True, use_fast_path=use_fast_path, device=device, dtype=None if autocast else torch.bfloat16
    )
    x = torch.randn(2, 33, 16).to(layer.in_proj.weight)
    assert layer.A_log.dtype == layer.D.dtype == torch.float32
    forward = torch.autocast(device, torch.bfloat16, enabled=autocast)(Mamba.__call__)
    assert assert_follows_the_paper(layer, x, TOLERANCE[torch.bfloat16], forward).dtype == torch.bfloat16


def test_the_state_dict_and_initial_values():
    layer = Mamba(40, d_state=3, dt_min=0.01, dt_max=0.02)
    assert [(name, *value.shape) for name, value in layer.state_dict().items()] == [
        ("A_log", 80, 3),
        ("D", 80),
        ("in_proj.weight", 160, 40),
        ("conv1d.weight", 80, 1, 4),
        ("conv1d.bias", 80),
        ("x_proj.weight", 9, 80),
        ("dt_proj.weight", 80, 3),
        ("dt_proj.bias", 80),
        ("out_proj.weight", 40, 80),
    ]
    torch.testing.assert_close(layer.A_log.exp(), torch.tensor([1.0, 2, 3]).expand(80, 3))
    assert 0.01 < F.softplus(layer.dt_proj.bias).min() < F.softplus(layer.dt_proj.bias).max() < 0.02
    assert [layer.dt_proj.bias._no_reinit, layer.A_log._no_weight_decay, layer.D._no_weight_decay] == [
        True
    ] * 3


@pytest.mark.parametrize("prompt", [1, 2, 6])
@torch.no_grad()
def test_decoding_continues_a_prompt(prompt):
    layer, x, cache = Mamba(8, dt_min=0.1, dt_max=1, layer_idx=0), torch.randn(2, 9, 8), InferenceParams(9, 2)
    for _ in range(2):  # the second pass reuses the cache
        outputs = []
        for part in x.split([prompt, *[1] * (9 - prompt)], dim=1):
            outputs.append(layer(part, cache))
            cache.seqlen_offset += part.shape[1]
        assert relative_error(torch.cat(outputs, dim=1), layer(x)) < TOLERANCE[torch.float32]
        cache.reset(9, 2)
    states = layer.allocate_inference_cache(2, 9)
    steps = [layer.step(token, *states)[0] for token in x.split(1, dim=1)]
    assert relative_error(torch.cat(steps, dim=1), layer(x)) < TOLERANCE[torch.float32]


def test_a_state_update_by_heads_is_a_step_of_the_grouped_scan():
    inputs, state = scan_inputs(2, 12, 3, 5, 2, gated=True), torch.zeros(2, 4, 3, 5)
    expected = reference_scan(**inputs, delta_softplus=True)
    A, D, bias = (inputs[name].unflatten(0, (4, 3)) for name in ("A", "D", "delta_bias"))
    for step in range(3):
        u, delta, z = (inputs[name][..., step].unflatten(1, (4, 3)) for name in ("u", "delta", "z"))
        y = selective_state_update(
            state, u, delta, A, inputs["B"][..., step], inputs["C"][..., step], D, z, bias, True
        )
    torch.testing.assert_close((y.flatten(1), state.flatten(1, 2)), (expected[0][..., -1], expected[1]))


@pytest.mark.parametrize("part", ["in_proj", "conv1d", "x_proj", "dt_proj", "out_proj"])
@pytest.mark.parametrize("change", ["adapter", "pruning"])
def test_a_changed_part_is_honoured(change, part):
    layer = Mamba(8)
    if change == "adapter":
        setattr(layer, part, Adapter(getattr(layer, part)))
    else:
        prune.random_unstructured(getattr(layer, part), "weight", 0.5).weight_orig.data.mul_(2)
    assert_follows_the_paper(layer, torch.randn(2, 7, 8))


def test_compile_and_export():
    layer, x = Mamba(8), torch.randn(2, 7, 8)
    exported = torch.export.export(layer, (x,)).module()
    assert relative_error(exported(2 * x), layer(2 * x)) < TOLERANCE[torch.float32]
    assert_follows_the_paper(
        copy.deepcopy(layer), x, forward=torch.compile(Mamba.forward, fullgraph=True, backend="aot_eager")
    )


def inner_inputs(states, **shapes):
    shapes = {
        "xz": (2, 12, 9),
        "conv1d_weight": (6, 1, 3),
        "conv1d_bias": (6,),
        "x_proj_weight": (2 + 2 * states, 6),
        "delta_proj_weight": (6, 2),
        "D": (6,),
        "delta_bias": (6,),
    } | shapes
    return {name: 0.5 * torch.randn(shape) for name, shape in shapes.items()} | {"A": -torch.rand(6, 4)}


def plain_inner(xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, A, D, delta_bias, **extra):
    x, z = xz.chunk(2, dim=1)
    u = F.silu(F.conv1d(x, conv1d_weight, conv1d_bias, padding=2, groups=6)[:, :, :9])
    low_rank, B, C = (u.mT @ x_proj_weight.T).tensor_split([2, 1 + len(x_proj_weight) // 2], dim=2)
    parts = {
        "dt": low_rank @ delta_proj_weight.T,
        "b": B + extra.get("B_proj_bias", 0),
        "c": C + extra.get("C_proj_bias", 0),
    }
    for name, part in parts.items():
        if (weight := extra.get(f"{name}_rms_weight")) is not None:
            parts[name] = part * (part.square().mean(2, keepdim=True) + 1e-6).rsqrt() * weight
    delta, B, C = (part.mT for part in parts.values())
    if A.is_complex():
        B, C = (torch.stack([rows[:, 0::2], rows[:, 1::2]], dim=3).flatten(2) for rows in (B, C))
    y, _ = reference_scan(u, delta, A, extra.get("B", B), C, D, z, delta_bias, True)
    if "A_b" in extra:
        u, delta, B, C, z = (tensor.flip(2) for tensor in (u, delta, B, C, z))
        y = y + reference_scan(u, delta, extra["A_b"], B, C, D, z, delta_bias, True)[0].flip(2)
    return (
        F.linear(y.mT, extra["out_proj_weight"], extra["out_proj_bias"]) if "out_proj_weight" in extra else y
    )


OUT = {"out_proj_weight": (5, 6), "out_proj_bias": (5,)}


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (mamba_inner_fn, OUT | {"B_proj_bias": (4,), "C_proj_bias": (4,)}),
        (mamba_inner_fn, OUT | {"B": (6, 4)}),
        (mamba_inner_fn, OUT | {"b_rms_weight": (4,), "c_rms_weight": (4,), "dt_rms_weight": (6,)}),
        (mamba_inner_fn_no_out_proj, {}),
        (bimamba_inner_fn, OUT | {"A_b": (6, 4)}),
    ],
)
def test_the_inner_functions(function, shapes):
    inputs, dy = inner_inputs(4, **shapes), torch.randn((2, 9, 5) if shapes else (2, 6, 9))
    actual = output_and_gradients(function, inputs, dy)
    assert_all_close(actual, exact_results(plain_inner, inputs, dy), TOLERANCE[torch.float32])


def test_a_complex_decay():
    inputs = inner_inputs(8, **OUT)
    inputs["A"] = inputs["A"] * (1 + 1j)
    assert relative_error(mamba_inner_fn(**inputs), plain_inner(**inputs)) < TOLERANCE[torch.float32]


def test_errors_name_the_argument():
    layer, x = Mamba(8, layer_idx=0), torch.randn(2, 3, 8)
    with pytest.raises(ValueError, match=r"hidden_states must have shape \(batch, L, 8\)"):
        layer(x.mT)
    with pytest.raises(ValueError, match=r"hidden_states must have shape \(batch, 1, 8\)"):
        layer(x, InferenceParams(9, 2, seqlen_offset=1))
    with pytest.raises(ValueError, match=r"the cached state must have shape \(2, 16, 16\)"):
        layer(x, InferenceParams(9, 5, key_value_memory_dict={0: layer.allocate_inference_cache(5, 9)}))
    with pytest.raises(ValueError, match="layer_idx"):
        Mamba(8)(x, InferenceParams(9, 2))
    with pytest.raises(ValueError, match="d_state must be at least 1"):
        Mamba(8, d_state=0)
    with pytest.raises(TypeError, match="bimamba_type"):
        Mamba(8, bimamba_type="v2")
