from importlib import import_module

import pytest
import torch

from fastcrop.dropin import mamba_ssm, vmamba
from fastcrop.reference.selective_scan import selective_scan as reference
from fastcrop.testing import scan_inputs
from tests.numerics import TOLERANCE, assert_all_close, in_float64, output_and_gradients, relative_error

# The pixels of a 2x3 map, numbered by rows, in the order that each direction visits them.
ROWS, COLUMNS = [0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]
ORDERS = {
    0: [ROWS, COLUMNS, ROWS[::-1], COLUMNS[::-1]],
    1: [ROWS] * 4,
    2: [ROWS, ROWS, ROWS[::-1], ROWS[::-1]],
}


@pytest.mark.parametrize("function", [mamba_ssm.selective_scan_fn, mamba_ssm.selective_scan_ref])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mamba_ssms_scans(function, grouped, dtype):
    inputs = scan_inputs(2, 6, 9, 4, 2, gated=grouped, dtype=dtype)
    if not grouped:
        inputs |= {name: inputs[name][:, 0] for name in "BC"}
    names = "u", "delta", "A", "B", "C", "D", "z", "delta_bias"
    y, state = function(*map(inputs.get, names), True, True)
    expected = reference(**in_float64(inputs), delta_softplus=True)
    assert (y.dtype, state.dtype) == (dtype, torch.float32)
    assert_all_close({"y": y, "h": state}, dict(zip("yh", expected, strict=True)), TOLERANCE[dtype])
    assert torch.equal(function(**inputs, delta_softplus=True), y)


def test_the_selective_scan_package_has_no_gate(installed):
    package, inputs = import_module("selective_scan"), scan_inputs(2, 6, 9, 4, 2)
    arguments = [inputs[name] for name in ("u", "delta", "A", "B", "C", "D", "delta_bias")]
    expected = reference(**in_float64(inputs), delta_softplus=True)[0]
    for y in package.selective_scan_fn(*arguments, True, 2), package.selective_scan_ref(*arguments, True):
        assert relative_error(y, expected) < TOLERANCE[torch.float32]


def test_spatial_mambas_convolution_repeats_the_edge(installed):
    convolve = import_module("Dwconv.dwconv_layer").DepthwiseFunction.apply
    x, weight = torch.tensor([[[[1.0, 2.0, 4.0]]]]), torch.tensor([[[[1.0, 10.0, 100.0]]]])
    assert convolve(x, weight, None, 0, 1, False).flatten().tolist() == [211, 421, 442]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"backend": "torch"}, torch.float32),
        ({"oflex": False}, torch.float16),
        ({"backend": "mamba"}, torch.float16),
        ({"backend": "core"}, torch.float16),
    ],
)
def test_vmambas_scan_has_softplus_on_and_its_backends_dtype(options, dtype):
    inputs = scan_inputs(2, 8, 9, 1, 4, dtype=torch.float16)
    y = vmamba.selective_scan_fn(**inputs, **options)
    assert y.dtype == dtype
    assert relative_error(y, reference(**in_float64(inputs), delta_softplus=True)[0]) < TOLERANCE[dtype]


@pytest.mark.parametrize("scans", ORDERS)
@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("out_first", [False, True])
@pytest.mark.parametrize("in_first", [False, True])
def test_cross_scan_follows_the_orders_and_merge_is_its_transpose(in_first, out_first, one_by_one, scans):
    options = in_first, out_first, one_by_one, scans
    maps = torch.randn(2, 4, 5, 2, 3) if one_by_one else torch.randn(2, 5, 2, 3)
    pixels = (maps if one_by_one else torch.stack([maps] * 4, dim=1)).flatten(3)
    expected = torch.stack([pixels[:, k, :, order] for k, order in enumerate(ORDERS[scans])], dim=1)
    expected = expected if out_first else expected.movedim(3, 1)
    x, dy = maps if in_first else maps.movedim((-2, -1), (1, 2)), torch.randn(expected.shape)
    scanned = output_and_gradients(lambda x: vmamba.cross_scan_fn(x, *options), {"x": x}, dy)
    assert torch.equal(scanned["output"], expected)

    merged = vmamba.cross_merge_fn(dy.unflatten(3 if out_first else 1, (2, 3)), *options)
    torch.testing.assert_close(merged, scanned["x"].flatten(*((-2, -1) if in_first else (1, 2))))
    assert merged.is_contiguous()
    assert scanned["output"].is_contiguous()


def test_errors_name_the_argument():
    inputs = scan_inputs(1, 8, 3, 1)
    with pytest.raises(ValueError, match=r"backend .* got 'cuda'"):
        vmamba.selective_scan_fn(**inputs, backend="cuda")
    with pytest.raises(ValueError, match=r"delta .* divides 8, got 3"):
        vmamba.selective_scan_fn(**inputs | {"delta": inputs["delta"][:, :3]})
    with pytest.raises(ValueError, match=r"scans .* got 3"):
        vmamba.cross_scan_fn(torch.ones(1, 2, 3, 4), scans=3)
    with pytest.raises(ValueError, match="x must have 4 dimensions"):
        vmamba.cross_scan_fn(torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match=r"y must have shape \(batch, 4, C, H, W\)"):
        vmamba.cross_merge_fn(torch.ones(1, 4, 3, 20))
