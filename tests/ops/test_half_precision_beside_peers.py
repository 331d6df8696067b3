"""In 16 bits, the output and every gradient err against float64 at most twice as much as the peer's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fastcrop
from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.reference import attention, selective_scan, ss2d
from fastcrop.testing import attention_inputs, scan_inputs, ss2d_inputs
from tests.numerics import in_float64, output_and_gradients, relative_error

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["cuda", pytest.param("triton", marks=pytest.mark.triton)]),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
]
FP32_NOISE = 1e-6  # below this, the order of a sum decides whose fp32 gradient is closer


@pytest.fixture
def vmamba(device):
    if not vmamba_peer.runs_on(torch.device(device)):
        pytest.skip("needs VMamba's classification/models and its oflex extension on PYTHONPATH")
    return vmamba_peer.load(torch.device(device))


def assert_as_accurate(ours, peer, exact, inputs, dtype):
    def mixed(function, **tensors):
        with torch.autocast(next(iter(inputs.values())).device.type, dtype):
            return function(**tensors)

    grad_output = torch.randn_like(ours(**inputs), dtype=dtype)
    expected = output_and_gradients(exact, in_float64(inputs), grad_output)
    results = [output_and_gradients(partial(mixed, each), inputs, grad_output) for each in (ours, peer)]
    errors = {name: [relative_error(each[name], expected[name]) for each in results] for name in expected}
    assert {name: pair for name, pair in errors.items() if not pair[0] <= 2 * max(pair[1], FP32_NOISE)} == {}


@pytest.mark.usefixtures("vmamba")
@pytest.mark.parametrize("shape", [(2, 28, 25, 96, 6, 1), (2, 14, 14, 384, 12, 16)], ids=str)
def test_ss2d(shape, dtype, backend, device):
    peer = vmamba_peer.core(torch.device(device), *shape[3:])
    inputs = ss2d_inputs(*shape, dtype=dtype, device=device)
    assert_as_accurate(partial(fastcrop.ss2d, backend=backend), peer, ss2d.ss2d, inputs, dtype)


@pytest.mark.parametrize("shape", [(2, 384, 784, 1, 4), (2, 768, 196, 16, 4)], ids=str)
def test_selective_scan(shape, dtype, backend, device, vmamba):
    assert_as_accurate(
        partial(fastcrop.selective_scan, delta_softplus=True, backend=backend),
        partial(vmamba.selective_scan_fn, delta_softplus=True, oflex=False),
        lambda **tensors: selective_scan.selective_scan(**tensors, delta_softplus=True)[0],
        scan_inputs(*shape, dtype=dtype, device=device),
        dtype,
    )


@pytest.mark.parametrize("shape", [(16, 8, 90, 256), (1, 8, 900, 4096)], ids=str)
def test_attention(shape, dtype, backend, device):
    inputs = attention_inputs(*shape, dtype=dtype, device=device)
    bias = inputs.pop("prior").log().to(dtype)[:, None, None]  # SDPA rounds it, so both get it rounded
    assert_as_accurate(
        partial(fastcrop.biased_attention, log_prior=bias, backend=backend),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, bias),
        partial(attention.biased_attention, log_prior=bias.double()),
        inputs,
        dtype,
    )
