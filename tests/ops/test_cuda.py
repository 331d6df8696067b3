"""What is particular to the CUDA backend. The operators' own tests run on it too."""

import ctypes
import mmap
import os
import re
import shutil

import pytest
import torch

import fastcrop
from fastcrop.ops import native, segments
from fastcrop.testing import scan_inputs, ss2d_inputs
from tests import cuda_emulation
from tests.ops import test_attention, test_selective_scan, test_ss2d
from tests.ops.calls import every_call

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")
on_cuda = pytest.mark.parametrize("backend", ["cuda"])
needs_nvcc = pytest.mark.skipif(
    not shutil.which("nvcc") or os.environ.get("FASTCROP_SKIP_CUDA") == "1", reason="needs nvcc"
)


@pytest.fixture(params=[False, True], ids=["in order", "reversed"])
def _either_order(request, device, _emulated_cuda):
    """A missing barrier gives a wrong result in one of them."""
    if device == "cpu":
        cuda_emulation.configure(reverse=request.param)


@pytest.fixture
def cut_into(monkeypatch):
    monkeypatch.setattr(native, "multiprocessors", lambda device: 1000)
    return lambda count: monkeypatch.setattr(segments, "_MOST", count)


@on_cuda
@pytest.mark.usefixtures("_either_order")
@pytest.mark.parametrize(
    ("shape", "count"),
    [
        pytest.param((2, 5, 7, 33, 3, 2), 1, id="one segment of three runs"),
        pytest.param((1, 9, 13, 5, 2, 2), 3, id="a shorter last segment"),
        pytest.param((1, 13, 21, 3, 1, 1), 18, id="more segments than are chained at once"),
        pytest.param((1, 3, 11, 4, 31, 17), 2, id="B and C start a window and outlast it"),
        pytest.param((1, 4, 8, 64, 65, 1), 2, id="nothing ragged but a rank of three windows"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_ss2d_across_boundaries(shape, count, dtype, cut_into, backend, device):
    cut_into(count)
    inputs = ss2d_inputs(*shape, dtype=dtype, device=device)
    inputs["dt_projs_bias"] -= 3  # so that a state outlives its segment
    test_ss2d.check(inputs, backend)


@on_cuda
@pytest.mark.usefixtures("_either_order")
@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        pytest.param((1, 64, 132, 3, 1), 1, torch.float32, id="full blocks, one segment"),
        pytest.param((2, 70, 65, 1, 2), 2, torch.float32, id="groups of two ragged blocks"),
        pytest.param((1, 6, 261, 18, 1), 2, torch.float32, id="two windows, a shorter last segment"),
        pytest.param((1, 3, 644, 2, 1), 11, torch.float16, id="more segments than are chained at once"),
    ],
)
def test_scan_across_boundaries(shape, count, dtype, cut_into, backend, device):
    cut_into(count)
    inputs = scan_inputs(*shape, gated=True, dtype=dtype, device=device)
    inputs["delta_bias"] -= 3
    test_selective_scan.check(inputs, backend, through_last_state=True)


@on_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("before", "after"), [(2, 2), (0, 2), (4, 4)], ids=["start", "stride", "neither"])
def test_rows_that_are_misaligned_for_vectors(before, after, dtype, backend, device):
    inputs = scan_inputs(2, 3, 12, 2, dtype=dtype, device=device)
    for name in "u", "C":
        inputs[name] = torch.nn.functional.pad(inputs[name], (before, after), value=torch.nan)[
            ..., before:-after
        ]
    test_selective_scan.check(inputs, backend)


@on_cuda
@pytest.mark.usefixtures("_either_order")
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((2, 2, 65, 33, 4, 4), torch.float32), ((1, 1, 33, 65, 68, 132), torch.float16)],
    ids=["blocks and tiles", "slabs"],
)
def test_attention_across_boundaries(sizes, dtype, backend, device):
    mask = test_attention.dropped_weights("reference", device, *sizes[:4], 0.25) > 0
    test_attention.check(
        backend, test_attention.make_inputs(device, *sizes, dtype), mask=mask, dropout_p=0.25
    )


@on_cuda
def test_attention_weights_still_sum_to_one_in_tf32(backend, device):
    inputs = test_attention.make_inputs(device, 1, 1, 16, 256, dtype=torch.float16)
    inputs["v"].fill_(1)
    assert fastcrop.biased_attention(**inputs, backend=backend).unique().tolist() == [1]


def test_half_precision_on_a_gpu_without_tf32(monkeypatch):
    cuda_emulation.emulate(monkeypatch)
    cuda_emulation.configure(tensor_cores=False)
    test_attention.check("cuda", test_attention.make_inputs("cpu", 1, 1, dtype=torch.bfloat16))
    test_ss2d.check(ss2d_inputs(1, 2, 3, 4, 2, 1, dtype=torch.bfloat16), "cuda")


@on_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_are_rounded_as_torch_rounds_them(dtype, backend, device):
    inputs = scan_inputs(1, 3, 200, 1, dtype=dtype, device=device)
    inputs["B"].zero_()
    inputs["D"] = torch.tensor([1.5, 1.001, torch.nan], device=device)  # 1.5 makes ties
    y = fastcrop.selective_scan(**inputs, delta_softplus=True, backend=backend)
    torch.testing.assert_close(
        y, (inputs["D"][:, None] * inputs["u"]).to(dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_byte_offsets_past_32_bits(dim, monkeypatch):
    def spread(tensor):
        """Its two slices along `dim` lie 4 GiB apart, in pages that are otherwise never touched."""
        memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096, flags=mmap.MAP_PRIVATE), dtype=tensor.dtype)
        strides = [2**30 if i == dim else stride for i, stride in enumerate(tensor.stride())]
        return memory.as_strided(tensor.shape, strides).copy_(tensor)

    cuda_emulation.emulate(monkeypatch)
    inputs = scan_inputs(2, 2, 8, 2, 2)
    names = ["B", "u"] if dim < 2 else ["B"]  # u's third dimension is its length
    test_selective_scan.check(inputs | {name: spread(inputs[name]) for name in names}, "cuda")
    inputs = test_attention.make_inputs("cpu", 2, 2, 2, 2)
    test_attention.check("cuda", inputs | {"k": spread(inputs["k"])})


def test_a_size_that_would_wrap_is_declined():
    with pytest.raises(NotImplementedError, match=r"below 2\^30"):
        native.call_cpu("ss2d_forward", native.struct((ctypes.c_int, "size")), size=2**32 + 1)


def test_it_is_unavailable_on_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(OSError, match="ROCm"):
        native.cuda_library.__wrapped__()


@needs_nvcc
def test_the_built_library_has_ptx_and_spills_nothing():
    from tools.offline_gpu import cuobjdump

    library = native.cuda_library()._name
    assert ".ptx" in cuobjdump("-lptx", library)
    usage = cuobjdump("-res-usage", library)
    stacks = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)
    assert len({name for name, _ in stacks}) == 12
    assert [name for name, stack in stacks if stack != "0"] == []


@needs_nvcc
@every_call
def test_a_launch_error_has_cudas_message(call, monkeypatch):
    built = native.cuda_library()
    cuda_emulation.emulate(monkeypatch)
    monkeypatch.setattr(native, "cuda_library", lambda: built)
    monkeypatch.setattr(native, "current_stream", lambda: (9999, 0))  # no such device
    monkeypatch.setenv("FASTCROP_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match=r"_forward did not launch: .*(driver|device)"):
        call(**call.inputs(1, 2))
