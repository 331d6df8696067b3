"""The kernels compile for real GPUs, fit them, and do not compile again for a new size.

Compiling is what these tests cost, so each takes the widest call of its kind, and the architectures take
turns at the dtypes. `python -m tools.kernel_costs` compiles any other.
"""

from functools import partial

import pytest
import torch

from fastcrop import biased_attention
from fastcrop.bench.operators import OPERATORS
from fastcrop.testing import TOLERANCE, attention_inputs, output_and_gradients
from tests.numerics import assert_all_close
from tools.kernel_costs import compiled_kernels
from tools.offline_gpu import SHARED_BYTES, inner_loops

pytestmark = pytest.mark.triton

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
CPU = torch.device("cpu")
# Small maps and batches take the same compiled kernels as large ones.
ONE_STATE, MANY_STATES = ("ss2d", (1, 7, 7, 768, 48, 1)), ("ss2d", (1, 7, 7, 1536, 48, 16))
SHORT_SCAN, WIDE_SCAN = ("selective_scan", (1, 128, 196, 1, 4)), ("selective_scan", (1, 128, 196, 16, 4))
ATTENTION = "biased_attention", (1, 2, 90, 256)
LITTLE = 128  # bytes of spill: a few dozen accesses to L1 in a loop of thousands of instructions


def _step(operator, shape, dtype):
    OPERATORS[operator].work(shape, dtype, CPU)()


def launches(simulator, call, dtype, **options):
    """Loading a kernel raises if it overflows the card's shared memory."""
    return simulator.call(_step, *call, dtype, execute=False, **options).launches


def spills(launches, allowed):
    return {launch.name: launch.spilled for launch in launches if launch.spilled > allowed}


@pytest.mark.parametrize(
    ("call", "sm", "dtype"),
    [
        (ONE_STATE, 86, FP32),
        (ONE_STATE, 120, BF16),
        (MANY_STATES, 86, FP32),
        (MANY_STATES, 120, BF16),
        (SHORT_SCAN, 120, FP32),
        (WIDE_SCAN, 86, FP16),
    ],
    ids=str,
)
def test_the_tuned_kernels_fit(simulator, call, sm, dtype):
    found = launches(simulator, call, dtype, sm=sm)
    assert sum(launch.name.startswith(("one_state", "many_states")) for launch in found) == 2
    assert spills(found, LITTLE) == {}


@pytest.mark.parametrize(
    ("call", "dtype"), [(ONE_STATE, BF16), (WIDE_SCAN, FP32), (ATTENTION, BF16)], ids=str
)
def test_the_portable_kernels_do_not_spill_on_an_h100(simulator, call, dtype):
    assert spills(launches(simulator, call, dtype, kernels="portable"), 0) == {}


@pytest.mark.parametrize(("size", "dtype"), [(64, FP16), (128, FP16)], ids=str)
def test_attention_fits_a_gpu_without_tensor_cores(simulator, size, dtype):
    call = "biased_attention", (1, 2, 90, 256, size, size)
    assert spills(launches(simulator, call, dtype, sm=75), LITTLE) == {}


def _attention_with_dropout(backend):
    torch.manual_seed(0)
    inputs = attention_inputs(1, 1, 5, 35, 256, 256)
    return output_and_gradients(
        partial(biased_attention, dropout_p=0.3, backend=backend), inputs, inputs["q"]
    )


def test_the_widest_heads_fit_64_kib_in_tiles_of_eight_keys(simulator):
    run = simulator.call(_attention_with_dropout, "triton", sm=75)
    assert_all_close(run.result, _attention_with_dropout("reference"), TOLERANCE[FP32])


def _shared_bytes_on_amd(operator, shape, dtype):
    return {
        kernel.name: kernel.metadata.shared
        for _, kernel in compiled_kernels("gfx942", operator, shape, dtype)
    }


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (ONE_STATE, BF16),
        (("selective_scan", (1, 32, 321, 16, 1)), FP16),  # odd, and long enough to be split
        (ATTENTION, FP32),
        (("assign", (2, 90, 37)), FP32),
    ],
    ids=str,
)
def test_the_kernels_fit_an_amd_gpu(simulator, call, dtype):
    shared = simulator.call(_shared_bytes_on_amd, *call, dtype, kernels=None).result
    assert max(shared.values()) <= SHARED_BYTES["gfx942"]


@pytest.mark.parametrize(
    ("call", "dtype", "sizes"),
    [
        (ONE_STATE, BF16, [(1, 1, 1), (2, 16, 32), (3, 7, 129)]),
        (WIDE_SCAN, FP32, [(2, 256, 4), (3, 384, 132)]),
        (ATTENTION, BF16, [(2, 1, 1, 2), (16, 16, 32, 32), (3, 7, 129, 33)]),  # one key would be a broadcast
        (("assign", (2, 90, 37)), FP32, [(1, 96, 1), (1, 90, 3000)]),
    ],
    ids=str,
)
def test_a_new_size_does_not_compile_the_portable_kernels_again(simulator, call, dtype, sizes):
    operator, shape = call
    first, *others = (
        [
            launch.hash
            for launch in launches(
                simulator, (operator, size + shape[len(size) :]), dtype, kernels="portable"
            )
        ]
        for size in [shape, *sizes]
    )
    assert others == [first] * len(sizes)


def test_the_assignment_stays_in_registers(simulator):
    (launch,) = launches(simulator, ("assign", (2, 90, 37)), FP32)
    assert (launch.shared, launch.spilled) == (0, 0)


def _loops(operator, shape):
    return [len(inner_loops(kernel)) for _, kernel in compiled_kernels("sm_90", operator, shape, BF16)]


def test_loops_are_found_in_the_machine_code(simulator):
    assert simulator.call(_loops, *ATTENTION).result == [1, 2]
