"""What PyTorch's users expect of any operator, for all of ours."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fastcrop.nn import SS2D, BiasedCrossAttention
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients
from tests.ops.calls import dynamic_shapes, every_call_and_fused_layer


@pytest.fixture
def on_backend(backend, monkeypatch):
    monkeypatch.setenv("FASTCROP_BACKEND", backend)


@every_call_and_fused_layer
def test_an_exported_program_takes_other_sizes_after_saving(call):
    inputs, file = call.inputs(2, 3), io.BytesIO()
    torch.export.save(
        torch.export.export(call, (), inputs, dynamic_shapes=dynamic_shapes(call, inputs)), file
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for sizes in (3, 12), (2, 10):
        inputs = call.inputs(*sizes, seed=1)
        d_out = torch.randn_like(call(**inputs))
        actual, expected = (output_and_gradients(function, inputs, d_out) for function in (loaded, call))
        is_same_operator = "fastcrop" in loaded.code  # a fused layer is exported in its plain form
        assert_all_close(actual, expected, 0 if is_same_operator else TOLERANCE[torch.float32])


@every_call_and_fused_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, reentrant):
    inputs = call.inputs(2, 3)
    d_out = torch.randn_like(call(**inputs))
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
    out = checkpoint(call, *leaves.values(), use_reentrant=reentrant)
    out.backward(d_out)
    actual = {"output": out, **{name: leaf.grad for name, leaf in leaves.items()}}
    assert_all_close(actual, output_and_gradients(call, inputs, d_out), 0)


@every_call_and_fused_layer
@pytest.mark.usefixtures("on_backend")
def test_inference_mode_leaves_nothing_that_training_trips_on(call, device):
    with torch.inference_mode():
        inferred = call(**call.inputs(1, 1, device=device))
    trained = output_and_gradients(call, call.inputs(1, 1, device=device), inferred.clone())
    assert torch.equal(trained["output"], inferred)


@every_call_and_fused_layer
@pytest.mark.usefixtures("on_backend", "nan_filled_allocations")
def test_an_empty_batch(call, device):
    inputs = call.inputs(0, 2, device=device)
    results = output_and_gradients(call, inputs, call(**inputs))
    assert results.pop("output").shape == (0, *call(**call.inputs(1, 2, device="meta")).shape[1:])
    assert_all_close(results, {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}, 0)


LAYOUTS = {
    "reversed dimensions": lambda x: (
        x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1])
    ),
    "offset slice": lambda x: F.pad(x, (1, 2), value=torch.nan)[..., 1:-2],
    "expanded": lambda x: x[..., :1].expand_as(x),
}


@every_call_and_fused_layer
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.usefixtures("on_backend")
def test_any_strides(call, layout):
    inputs = call.inputs(2, 3)
    strided = {name: LAYOUTS[layout](tensor) for name, tensor in inputs.items()}
    d_out = LAYOUTS[layout](torch.randn_like(call(**inputs)))
    dense = {name: tensor.contiguous() for name, tensor in strided.items()}
    expected = output_and_gradients(call, dense, d_out.contiguous())
    assert_all_close(output_and_gradients(call, strided, d_out), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (partial(SS2D, 8, 2, forward_type="v0"), [(2, 3, 4, 8)]),
        (partial(SS2D, 8, 1, forward_type="v05_oncnorm_noz"), [(2, 3, 4, 8)]),
        (partial(BiasedCrossAttention, 8, 2), [(2, 3, 8), (2, 5, 8)]),
    ],
    ids=["v0", "v05", "attention"],
)
def test_a_used_layer_can_be_duplicated(duplicate, make, shapes):
    layer, inputs = make(), [torch.randn(shape) for shape in shapes]
    expected = layer(*inputs)
    expected.sum().backward()
    twin = duplicate(layer)
    for parameter in layer.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(*inputs), expected)
    assert twin(*(x[:0] for x in inputs)).shape == expected[:0].shape
