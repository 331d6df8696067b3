"""Launches that fill a GPU, where races show, and tensors whose offsets pass 32 bits."""

from functools import partial

import pytest
import torch

import fastcrop
from fastcrop.ops.assignment import assign
from fastcrop.testing import attention_inputs, scan_inputs, ss2d_inputs
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("nan_filled_allocations")]
on_both = pytest.mark.parametrize("backend", ["cuda", pytest.param("triton", marks=pytest.mark.triton)])

# Each operator, its inputs, and which of those have a batch.
OPERATORS = {
    "ss2d": (fastcrop.ss2d, ss2d_inputs, ["x"]),
    "scan": (partial(fastcrop.selective_scan, delta_softplus=True), scan_inputs, ["u", "delta", "B", "C"]),
    "attention": (fastcrop.biased_attention, attention_inputs, ["q", "k", "v", "prior"]),
}


def prepared(name, shape, backend, device):
    function, make_inputs, _ = OPERATORS[name]
    function, inputs = (
        partial(function, backend=backend),
        make_inputs(*shape, dtype=torch.bfloat16, device=device),
    )
    return function, inputs, torch.randn_like(function(**inputs))


def require_gigabytes(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@on_both
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ss2d", (16, 56, 50, 96, 6, 1)),
        ("ss2d", (8, 28, 33, 384, 12, 16)),
        ("scan", (1, 384, 3136, 1, 4)),
        ("scan", (32, 768, 196, 16, 4)),
        ("attention", (16, 8, 90, 256)),
    ],
    ids=str,
)
def test_a_hundred_repeats_agree_bit_for_bit(name, shape, backend, device):
    step = partial(output_and_gradients, *prepared(name, shape, backend, device))
    first = step()
    repeats = (step() for _ in range(100))
    differing = sum((result[key] != first[key]).sum() for result in repeats for key in first)
    assert differing == 0


@on_both
@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "shape", "gigabytes"),
    [
        ("ss2d", (1, 128, 128, 96, 6, 1), 70),
        ("scan", (1, 512, 4096, 1), 48),
        ("attention", (1, 8, 90, 4096), 40),
    ],
    ids=str,
)
def test_gradients_past_two_to_the_31_elements(name, shape, gigabytes, backend, device):
    """Only the batch's last sample is not zero, so the parameters' gradients are that sample's too."""
    require_gigabytes(gigabytes)
    function, one, grad_output = prepared(name, shape, backend, device)
    batched = OPERATORS[name][2]
    batch = 2**31 // max(one[key].numel() for key in batched) + 2

    def last_of_many(tensor):
        many = tensor.new_zeros(batch, *tensor.shape[1:])
        many[-1:] = tensor
        return many

    many = one | {key: last_of_many(one[key]) for key in batched}
    actual = output_and_gradients(function, many, last_of_many(grad_output))
    actual |= {key: actual[key][-1:] for key in [*batched, "output"]}
    assert_all_close(actual, output_and_gradients(function, one, grad_output), TOLERANCE[torch.bfloat16])


@pytest.mark.alone
@pytest.mark.triton
def test_an_assignment_past_two_to_the_31_elements():
    require_gigabytes(32)
    cost = torch.randn(8000, 90, 3000, device="cuda")
    valid = torch.arange(3000, device="cuda") >= 2990
    assert torch.equal(
        assign(cost, valid, backend="triton")[-1], assign(cost[-1], valid, backend="reference")
    )
