"""`biased_attention` as a PyTorch operator: checks, autocast, compilation and graph capture."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from fastcrop import biased_attention
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients


def make_inputs(device="cpu", batch=2, queries=5, keys=7):
    shapes = {"q": (queries, 3, 8), "k": (keys, 3, 8), "v": (keys, 3, 4)}
    inputs = {name: torch.randn(batch, *shape).to(device).transpose(1, 2) for name, shape in shapes.items()}
    return {**inputs, "prior": torch.rand(batch, keys).to(device)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(2, 5, 8)}, ValueError, "q must have shape"),
        ({"q": torch.ones(2, 3, 5, 0)}, ValueError, "q must have a head size"),
        ({"q": torch.ones(2, 3, 5, 8, dtype=torch.int64)}, TypeError, "q must be float"),
        ({"k": torch.ones(2, 3, 7, 9)}, ValueError, "k must have shape"),
        ({"k": torch.ones(2, 3, 7, 8, device="meta")}, ValueError, "k must be on cpu"),
        ({"k": torch.ones(2, 3, 7, 8).half()}, TypeError, "k must be torch.float32"),
        ({"k": None}, TypeError, "k must be a tensor"),
        ({"prior": [1.0]}, TypeError, "^prior must be a tensor"),
        ({"prior": torch.ones(2, 7).to_sparse()}, TypeError, "^prior must be a dense"),
        ({"v": torch.ones(2, 3, 6, 4)}, ValueError, "v must have shape"),
        ({"v": torch.ones(2, 3, 7, 4).half()}, TypeError, "v must be torch.float32"),
        ({"prior": torch.ones(5, 7)}, ValueError, "^prior must have shape"),
        ({"prior": torch.ones(2, 5, 7)}, ValueError, "^prior must have shape"),
        ({"prior": torch.ones(2, 7, dtype=torch.bool)}, TypeError, "^prior must be float"),
        ({"prior": torch.ones(2, 7, device="meta")}, ValueError, "^prior must be on cpu"),
        ({"prior": None, "log_prior": torch.ones(2, 2, 5, 7)}, ValueError, "log_prior must have shape"),
        ({"log_prior": torch.ones(2, 7)}, ValueError, "prior and log_prior"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between"),
        ({"dropout_p": torch.nan}, ValueError, "dropout_p must be between"),
        ({"dropout_p": "0.1"}, TypeError, "dropout_p must be a number"),
        ({"scale": torch.inf}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"backend": "flash"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        biased_attention(**{**make_inputs(), **changes})


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.triton)])
def test_triton_declines_large_heads(backend, device):
    x = torch.ones(1, 1, 2, 257, device=device)
    with pytest.raises(NotImplementedError, match="up to 256, got 257"):
        biased_attention(x, x, x, backend=backend)


@pytest.mark.triton
@pytest.mark.parametrize("size", [64, 24, 5])
def test_strides_look_alike_to_triton_at_every_length(size):
    from fastcrop.triton_kernels.attention.strided import layout

    def specialisation(tensor, **options):
        *strides, unit = layout(tensor.shape, tensor.stride(), **options)
        return *((stride == 1, stride % 16 == 0) for stride in strides), unit.value

    lengths = 2, 15, 16, 90, 256
    assert len({specialisation(torch.empty(2, 3, n, size)) for n in (1, *lengths)}) == 1
    assert len({specialisation(torch.empty(2, 3, n, n), rows_are_vectors=False) for n in lengths}) == 1


def test_the_registered_operators_check_their_arguments_too():
    q, k, v, prior = make_inputs().values()
    forward, backward = torch.ops.fastcrop.biased_attention, torch.ops.fastcrop.biased_attention_backward
    options = False, None, 0.5, None
    with pytest.raises(ValueError, match=r"^v must"):
        forward(q, k, v[:, :, 1:], prior, None, *options)
    with pytest.raises(ValueError, match=r"^seed must"):
        forward(q, k, v, prior, torch.tensor(7, dtype=torch.int32), *options)
    out, stats = forward(q, k, v, prior, None, *options)
    saved = {"out": out, "stats": stats, "d_out": out}
    for name in saved:
        with pytest.raises(ValueError, match=f"^{name} must"):
            backward(q, k, v, prior, None, *{**saved, name: saved[name][1:]}.values(), True, *options)


def test_heads_merge_without_a_copy():
    assert biased_attention(**make_inputs()).transpose(1, 2).is_contiguous()


def test_gradcheck_in_float64():
    inputs = [tensor.double().requires_grad_() for tensor in make_inputs(batch=1, queries=2, keys=3).values()]
    assert torch.autograd.gradcheck(biased_attention, inputs, fast_mode=True)


@pytest.mark.parametrize("full", [True, False], ids=["prior and dropout", "plain"])
def test_opcheck(backend, device, full):
    q, k, v, prior = (x[:1, :2] if x.dim() == 4 else x[:1, None, None] for x in make_inputs(device).values())
    bias, seed = (prior.requires_grad_(), torch.tensor(7, device=device)) if full else (None, None)
    tensors = q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), bias, seed
    options = not full, None, 0.2 * full, backend
    torch.library.opcheck(torch.ops.fastcrop.biased_attention, (*tensors, *options))

    tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
    out, stats = torch.ops.fastcrop.biased_attention(*tensors, *options)
    arguments = *tensors, out, stats, torch.randn_like(out), full, *options
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(torch.ops.fastcrop.biased_attention_backward, arguments, test_utils=checks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_casts_all_but_the_prior(backend, device, dtype):
    inputs, d_out = make_inputs(device, batch=1), torch.randn(1, 3, 5, 4)
    inputs["prior"] *= 1e-8
    inputs["k"] = inputs["k"].to(dtype)
    attend = partial(biased_attention, backend=backend)
    with torch.autocast(device, dtype):
        actual = output_and_gradients(attend, inputs, d_out)
    assert (actual["output"].dtype, actual["q"].dtype) == (dtype, torch.float32)
    cast = {name: tensor if name == "prior" else tensor.to(dtype) for name, tensor in inputs.items()}
    assert_all_close(actual, output_and_gradients(attend, cast, d_out), 0)


def test_compiles_once_for_all_lengths_and_priors(backend, device):
    torch.compiler.reset()

    def attend(q, k, v, prior):
        return biased_attention(q, k, v, prior, dropout_p=0.2, scale=0.3, backend=backend)

    compiler = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=compiler)
    for queries, keys in (5, 7), (9, 16):
        inputs, d_out = make_inputs(device, 2, queries, keys), torch.randn(2, 3, queries, 4)
        torch.manual_seed(1)
        actual = output_and_gradients(compiled, inputs, d_out)
        torch.manual_seed(1)
        assert_all_close(actual, output_and_gradients(attend, inputs, d_out), 0)
    assert compiler.frame_count == 1


@pytest.mark.parametrize(
    ("compiler", "device"),  # both merge equal expressions; Inductor takes half a minute on a CPU
    [("aot_eager_decomp_partition", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
def test_identical_compiled_calls_draw_their_own_masks(compiler, device):
    @torch.compile(fullgraph=True, backend=compiler)
    def twice(q, k, v, prior):
        first, second = (biased_attention(q, k, v, prior, dropout_p=0.5) for _ in range(2))
        return first, second

    inputs = make_inputs(device)
    v = inputs["v"].requires_grad_()
    first, second = twice(**inputs)
    assert not torch.equal(first, second)
    # The output is linear in v, so this holds only if backward has each call's own mask.
    loss = (first + 3 * second).sum()
    torch.testing.assert_close((torch.autograd.grad(loss, v)[0] * v).sum(), loss, rtol=2e-5, atol=1e-4)


def test_checkpointing_draws_the_same_mask_again():
    inputs, d_out = make_inputs(), torch.randn(2, 3, 5, 4)
    attend = partial(biased_attention, dropout_p=0.5)
    torch.manual_seed(1)
    expected = output_and_gradients(attend, inputs, d_out)
    torch.manual_seed(1)
    actual = output_and_gradients(
        lambda **leaves: checkpoint(attend, *leaves.values(), use_reentrant=False), inputs, d_out
    )
    assert_all_close(actual, expected, 0)


def test_only_dropout_draws_random_numbers():
    inputs, state = make_inputs(), torch.get_rng_state()
    biased_attention(**inputs)
    assert torch.equal(torch.get_rng_state(), state)


def captured(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles the kernels
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step()


@pytest.mark.gpu
@pytest.mark.triton
def test_graph_replay_reads_new_inputs():
    inputs, d_out = make_inputs("cuda"), torch.randn(2, 3, 5, 4, device="cuda")
    step = partial(output_and_gradients, partial(biased_attention, backend="triton"), inputs, d_out)
    graph, results = captured(step)
    for name, tensor in make_inputs("cuda").items():
        inputs[name].copy_(tensor)
    graph.replay()
    expected = output_and_gradients(partial(biased_attention, backend="reference"), inputs, d_out)
    assert_all_close(results, expected, TOLERANCE[torch.float32])


@pytest.mark.gpu
@pytest.mark.triton
def test_graph_replay_draws_a_new_mask():
    inputs, d_out = make_inputs("cuda"), torch.randn(2, 3, 5, 4, device="cuda")
    attend = partial(biased_attention, dropout_p=0.5, backend="triton")
    graph, results = captured(partial(output_and_gradients, attend, inputs, d_out))
    graph.replay()
    first = results["output"].clone()
    graph.replay()
    assert not torch.equal(results["output"], first)
    loss = (results["output"] * d_out).sum()
    torch.testing.assert_close((results["v"] * inputs["v"]).sum(), loss, rtol=2e-5, atol=1e-4)
