"""Controls: the simulator passes a right kernel, and catches each kind of fault that is planted in it."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tests.simulator.memory import Fault

pytestmark = pytest.mark.triton

SIZE = 64


@triton.jit
def _product_kernel(a_ptr, b_ptr, out_ptr, shift, stride, steps, SIZE: tl.constexpr):
    """Sums `steps` products. They pass through shared memory, which asynchronous copies fill."""
    tile = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for step in tl.range(steps, num_stages=3):
        offsets = (tl.program_id(0) * steps + step) * SIZE * SIZE + tile
        total = tl.dot(tl.load(a_ptr + offsets), tl.load(b_ptr + offsets), total)
    tl.store(out_ptr + shift + tl.program_id(0) * stride + tile, total)


def _products(shift=0, stride=SIZE * SIZE):
    a, b = torch.randn(2, 2, 5, SIZE, SIZE).bfloat16()
    out = torch.empty(2, SIZE, SIZE)
    _product_kernel[(2,)](a, b, out, shift, stride, 5, SIZE)
    return out, (a.float() @ b.float()).sum(1)


def _without_barriers(ptx):
    return re.sub(r"bar(rier)?\.sync\s+0;", "", ptx)


def _without_waits(ptx):
    return re.sub(r"cp\.async\.wait_group\s+\w+;", "", ptx)


def _with_shared_memory_moved(ptx):
    return re.sub(r"(mov\.\w+\s+%\w+, )global_smem", r"\g<1>1024", ptx)


def _with_loads_moved_by_a_byte(ptx):
    return re.sub(r"(cp\.async\.cg\S+ \[[^]]*\], \[ %\w+ \+) 0", r"\1 1", ptx)


@pytest.mark.parametrize("sm", [80, 90])
def test_a_right_kernel_passes_and_is_counted(simulator, sm):
    run = simulator.call(_products, sm=sm)
    torch.testing.assert_close(*run.result, atol=1e-4, rtol=1e-5)
    assert run.kernels == ["_product_kernel"]
    assert run.total("global_loaded") == 2 * 2 * 5 * SIZE * SIZE * 2
    assert run.total("global_stored") == 2 * SIZE * SIZE * 4


@pytest.mark.parametrize(
    ("arguments", "edit", "message"),
    [
        ((), _without_barriers, "race in shared memory"),
        ((0, 0), None, "race in global memory"),
        ((16,), None, "outside global memory"),
        ((-16,), None, "outside global memory"),
        ((), _with_shared_memory_moved, "outside shared memory"),
        ((), _with_loads_moved_by_a_byte, "misaligned"),
    ],
)
def test_a_planted_fault_is_caught(simulator, arguments, edit, message):
    with pytest.raises(Fault, match=message):
        simulator.call(_products, *arguments, sm=80, edit=edit)


def test_a_copy_that_is_not_waited_for_leaves_nans(simulator):
    actual, _ = simulator.call(_products, sm=80, edit=_without_waits).result
    assert actual.isnan().all()
