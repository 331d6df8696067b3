"""Every backend of `biased_attention` against the float64 reference."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcrop import biased_attention
from fastcrop.reference import attention as reference
from fastcrop.testing import attention_inputs
from tests.numerics import TOLERANCE, assert_all_close, in_float64, output_and_gradients, relative_error

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")
every_dtype = pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)


def make_inputs(device, batch=2, heads=2, queries=5, keys=19, size=8, v_size=8, dtype=torch.float32):
    shapes = {"q": (queries, size), "k": (keys, size), "v": (keys, v_size)}
    inputs = {name: torch.randn(batch, heads, *shape).to(device, dtype) for name, shape in shapes.items()}
    return {**inputs, "prior": torch.rand(batch, keys).to(device) + 0.01}


def with_log_prior(inputs):
    inputs = dict(inputs)
    inputs["log_prior"] = inputs.pop("prior").log()
    return inputs


def check(backend, inputs, *, frozen=(), mask=None, dropout_p=0.0, scale=None):
    """Compares the output and the gradients of all but `frozen` with the reference's, and returns them."""
    q = inputs["q"]
    d_out = torch.randn(*q.shape[:3], inputs["v"].shape[3]).to(q)
    fixed = {name: inputs[name] for name in frozen}
    leaves = {name: tensor for name, tensor in inputs.items() if name not in frozen}
    factors = None if mask is None else mask.double() / (1 - dropout_p)
    exact = partial(reference.biased_attention, **in_float64(fixed), scale=scale, dropout=factors)
    expected = output_and_gradients(exact, in_float64(leaves), d_out)
    torch.manual_seed(1)
    ours = partial(biased_attention, **fixed, dropout_p=dropout_p, scale=scale, backend=backend)
    actual = output_and_gradients(ours, leaves, d_out)
    assert actual["output"].dtype == q.dtype
    assert_all_close(actual, expected, TOLERANCE[q.dtype])
    return actual


def dropped_weights(backend, device, batch, heads, queries, keys, dropout_p, seed=1):
    """Uniform weights of 1 after dropout, read out through identity values. `check` draws the same mask."""
    q, k = (torch.zeros(batch, heads, length, 1, device=device) for length in (queries, keys))
    v = torch.eye(keys, device=device).expand(batch, heads, keys, keys)
    torch.manual_seed(seed)
    return biased_attention(q, k, v, dropout_p=dropout_p, backend=backend) * keys


def test_reference_agrees_with_pytorch():
    q, k, v, prior = in_float64(make_inputs("cpu", v_size=3)).values()
    expected = F.scaled_dot_product_attention(q, k, v, prior.log()[:, None, None])
    assert relative_error(reference.biased_attention(q, k, v, prior), expected) < 1e-14


@every_dtype
def test_aescrop_shape_with_an_fp32_prior(backend, device, dtype):
    check(backend, make_inputs(device, 1, 1, 90, 256, 64, 32, dtype))


@pytest.mark.parametrize(
    ("dtype", "size", "v_size"),
    [(torch.float32, 1, 3), (torch.float32, 24, 100), (torch.float32, 256, 130), (torch.bfloat16, 72, 40),
     (torch.float16, 20, 256)],
    ids=str,
)  # fmt: skip
def test_head_sizes_with_dropout(backend, device, dtype, size, v_size):
    mask = dropped_weights("reference", device, 1, 1, 18, 37, 0.25) > 0
    check(backend, make_inputs(device, 1, 1, 18, 37, size, v_size, dtype), mask=mask, dropout_p=0.25)


@pytest.mark.parametrize(
    "shape", [(1, 19), (2, 3, 5, 19), (1, 3, 5, 19), (2, 1, 5, 19), (1, 3, 1, 19)], ids=str
)
def test_broadcast_priors(backend, device, shape):
    check(backend, {**make_inputs(device, heads=3), "prior": torch.rand(shape).to(device) + 0.01})


def test_prior_for_each_query_across_tiles(backend, device):
    inputs = make_inputs(device, 1, 1, 67, 70, dtype=torch.float16)
    check(backend, with_log_prior({**inputs, "prior": torch.rand(1, 1, 67, 70).to(device)}), scale=-0.7)


def test_prior_broadcast_over_keys_only_excludes_queries(backend, device):
    prior = torch.tensor([0.5, 0, 2, 0, 1], device=device).view(1, 1, 5, 1)
    check(backend, {**make_inputs(device), "prior": prior}, frozen=["prior"])


@every_dtype
def test_without_a_prior(backend, device, dtype):
    inputs = make_inputs(device, heads=1, dtype=dtype)
    del inputs["prior"]
    check(backend, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_prior_of_another_dtype(backend, device, dtype):
    inputs = make_inputs(device, heads=1, dtype=torch.bfloat16)
    assert check(backend, {**inputs, "prior": inputs["prior"].to(dtype)})["prior"].dtype == dtype


LAYOUTS = {
    "heads last": lambda x: x.transpose(1, -1).contiguous().transpose(1, -1),
    "split heads": lambda x: x.transpose(1, -2).contiguous().transpose(1, -2),
    "offset slice": lambda x: F.pad(x, (1, 2), value=torch.nan)[..., 1:-2],
    "every other": lambda x: x.repeat_interleave(2, dim=-1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(backend, device, layout):
    inputs = {name: LAYOUTS[layout](tensor) for name, tensor in make_inputs(device, keys=9).items()}
    check(backend, inputs)


def test_gradient_of_a_sum_has_zero_strides(backend, device):
    inputs = make_inputs(device)
    prior, d_out = inputs.pop("prior"), torch.ones((), device=device).expand(2, 2, 5, 8)
    actual = output_and_gradients(partial(biased_attention, prior=prior, backend=backend), inputs, d_out)
    exact = partial(reference.biased_attention, prior=prior.double())
    assert_all_close(actual, output_and_gradients(exact, in_float64(inputs), d_out), TOLERANCE[torch.float32])


@settings(max_examples=6)
@given(
    sizes=st.tuples(*(st.integers(*span) for span in [(1, 2), (1, 2), (1, 40), (2, 70), (2, 40), (1, 40)])),
    broadcast=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    is_log=st.booleans(),
)
def test_any_shape(backend, device, sizes, broadcast, is_log):
    torch.manual_seed(0)
    shape = [1 if shared else size for size, shared in zip(sizes, broadcast, strict=False)]
    inputs = {**make_inputs(device, *sizes), "prior": torch.rand(*shape, sizes[3]).to(device) + 0.01}
    check(backend, with_log_prior(inputs) if is_log else inputs)


@settings(max_examples=40)
@given(
    threads=st.integers(1, 3),
    sizes=st.tuples(
        st.integers(1, 2),
        st.integers(1, 2),
        st.sampled_from([1, 4, 5, 17, 52, 101]),
        st.sampled_from([9, 16, 33, 256, 259, 530]),
        *[st.sampled_from([2, 16, 21, 64])] * 2,
    ),
    dtype=st.sampled_from(list(TOLERANCE)),
    by_query=st.booleans(),
    dropout_p=st.sampled_from([0.0, 0.3]),
)
def test_cpu_tiles_and_threads(threads, sizes, dtype, by_query, dropout_p):
    torch.manual_seed(0)
    batch, heads, queries, keys, *_ = sizes
    inputs = make_inputs("cpu", *sizes, dtype)
    inputs["prior"] = torch.rand(batch, 1, queries if by_query else 1, keys) + 0.01
    mask = dropped_weights("reference", "cpu", batch, heads, queries, keys, dropout_p) > 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        check("cpu", inputs, mask=mask, dropout_p=dropout_p)


def test_a_single_key_gives_its_value(backend, device):
    inputs = make_inputs(device, keys=1)
    torch.testing.assert_close(biased_attention(**inputs, backend=backend), inputs["v"].expand(2, 2, 5, 8))


@pytest.mark.parametrize("empty", ["heads", "queries", "keys", "v_size"])
def test_empty(backend, device, empty):
    results = check(backend, make_inputs(device, **{empty: 0}))
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("is_log", [False, True], ids=["prior", "log_prior"])
@pytest.mark.parametrize("learned", [True, False], ids=["learned", "frozen"])
def test_excluded_keys_and_samples(backend, device, is_log, learned):
    inputs = make_inputs(device, heads=1, keys=70)
    inputs["prior"][0, :66] = 0  # whole tiles go by before the first key that counts
    inputs["prior"][1] = 0
    inputs["v"][0, :, :66] = 1e30
    inputs = with_log_prior(inputs) if is_log else inputs
    results = check(backend, inputs, frozen=[] if learned else list(inputs)[3:])
    assert not any(result[1].any() for result in results.values())
    assert not results["k"][0, :, :66].any()
    assert not results["v"][0, :, :66].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("frozen", [[], ["prior"]], ids=["learned", "frozen"])
def test_a_prior_too_small_for_fp16(backend, device, dtype, frozen):
    inputs = make_inputs(device, heads=1, dtype=dtype)
    check(backend, {**inputs, "prior": inputs["prior"] * 1e-8}, frozen=frozen)


@pytest.mark.parametrize("keys", [64, 70, 192])
def test_every_logit_near_minus_120(backend, device, keys):
    inputs = with_log_prior(make_inputs(device, 1, 1, keys=keys))
    check(backend, {**inputs, "log_prior": inputs["log_prior"] - 120})

    del inputs["log_prior"]  # now from q and k alone, where a padded key's logit of 0 would win
    inputs["q"][..., 0], inputs["k"][..., 0] = 11, -11
    check(backend, inputs, scale=1.0)


@pytest.mark.parametrize("offset", [-90, -50, 45, 90])
def test_cpu_logits_that_jump_between_tiles(offset):
    inputs = with_log_prior(make_inputs("cpu", keys=300))
    inputs["log_prior"][0, :256] += offset
    inputs["log_prior"][1, :256] = -torch.inf
    check("cpu", inputs, frozen=["log_prior"])


@pytest.mark.parametrize(("size", "v_size"), [(8, 4), (4, 8)])
def test_cpu_long_sequences_with_unequal_heads(size, v_size):
    check("cpu", attention_inputs(1, 2, 257, 1025, size, v_size), frozen=["prior"])


@pytest.mark.parametrize("masked", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("learned", [True, False], ids=["learned", "frozen"])
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_a_large_finite_mask_on_every_key_acts_as_in_fp32_softmax(backend, device, masked, learned):
    inputs, d_out = make_inputs(device, 1, 1), torch.randn(1, 1, 5, 8)
    del inputs["prior"]
    mask = {"log_prior": torch.full((5, 19), masked, device=device).triu()[None, None]}
    leaves, fixed = (inputs | mask, {}) if learned else (inputs, mask)
    actual = output_and_gradients(partial(biased_attention, **fixed, backend=backend), leaves, d_out)
    expected = output_and_gradients(partial(reference.biased_attention, **fixed), leaves, d_out)
    assert_all_close(actual, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("value", [-0.5, torch.nan, torch.inf])
@pytest.mark.parametrize("v_size", [8, 4])
@pytest.mark.parametrize("others", [1.0, 0.0])
@pytest.mark.filterwarnings("ignore:invalid value|All-NaN:RuntimeWarning")
def test_an_invalid_prior_gives_nan(backend, device, value, v_size, others):
    inputs = make_inputs(device, heads=1, v_size=v_size)
    inputs["prior"][0] = others
    inputs["prior"][0, 3] = value
    out = biased_attention(**inputs, backend=backend)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@every_dtype
def test_an_infinite_prior_gives_nan_wherever_it_is_in_a_cpu_vector(dtype):
    inputs = make_inputs("cpu", batch=35, heads=1, keys=35, dtype=dtype)
    inputs["prior"].fill_diagonal_(torch.inf)
    assert biased_attention(**inputs, backend="cpu").isnan().all()


def test_gradients_repeat_bit_for_bit(backend, device):
    inputs, d_out = make_inputs(device, 1, 2, 33, 33), torch.randn(1, 2, 33, 8)

    def run():
        torch.manual_seed(1)
        return output_and_gradients(partial(biased_attention, dropout_p=0.1, backend=backend), inputs, d_out)

    first = run()
    for _ in range(100 if device == "cuda" else 1):
        assert_all_close(run(), first, 0)


@pytest.mark.parametrize("dropout_p", [0.1, 0.75])
def test_dropout_rate_and_gain(dropout_p):
    weights = dropped_weights("cpu", "cpu", 2, 4, 256, 128, dropout_p)
    kept = (weights > 0).double()
    assert weights[weights > 0].unique().tolist() == pytest.approx([1 / (1 - dropout_p)])
    noise = (kept - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5
    bound = 5 / noise.numel() ** 0.5  # five standard deviations
    assert noise.mean().abs() < bound
    for dim, shift in [(1, 1), (2, 1), (3, 1), (3, 2), (3, 8), (3, 16), (3, 32)]:
        assert (noise * noise.roll(shift, dim)).mean().abs() < bound
    assert (noise[0] * noise[1]).mean().abs() < bound * 2**0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gradients_follow_the_mask_that_forward_used(backend, device, dtype):
    mask = dropped_weights("reference", device, 1, 1, 67, 70, 0.3) > 0
    check(backend, make_inputs(device, 1, 1, 67, 70, dtype=dtype), mask=mask, dropout_p=0.3)


def test_every_backend_draws_the_same_mask(backend, device):
    expected = dropped_weights("reference", device, 2, 3, 5, 45, 0.4)
    torch.testing.assert_close(dropped_weights(backend, device, 2, 3, 5, 45, 0.4), expected)
    assert not torch.equal(dropped_weights("reference", device, 2, 3, 5, 45, 0.4, seed=2), expected)


def test_dropping_everything(backend, device):
    attend = partial(biased_attention, dropout_p=1, backend=backend)
    results = output_and_gradients(attend, make_inputs(device, heads=1), torch.ones(2, 1, 5, 8))
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("swapped", [False, True])
def test_backward_on_another_backend_than_forward(backend, device, monkeypatch, dropout_p, swapped):
    q, k, v, prior = make_inputs(device, heads=1).values()
    prior[1] = 0
    q.requires_grad_()

    def gradient(forward, backward):
        torch.manual_seed(1)
        monkeypatch.setenv("FASTCROP_BACKEND", forward)
        out = biased_attention(q, k, v, prior, dropout_p=dropout_p)
        monkeypatch.setenv("FASTCROP_BACKEND", backward)
        return torch.autograd.grad(out.square().sum(), q)[0]

    mixed = gradient("reference", backend) if swapped else gradient(backend, "reference")
    assert relative_error(mixed, gradient("reference", "reference")) < TOLERANCE[torch.float32]


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.triton
def test_offsets_past_two_to_the_31():
    inputs = make_inputs("cuda", 1, 1, 3, 40, 16, 16, torch.float16)
    spread = torch.empty(39 * 2**26 + 16, device="cuda", dtype=torch.float16)
    inputs["k"] = spread.as_strided((1, 1, 40, 16), (0, 0, 2**26, 1)).copy_(inputs["k"])
    check("triton", inputs)
