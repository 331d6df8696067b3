import pytest
import torch
from torch import nn

from fastcrop.nn import BiasedCrossAttention
from tests.numerics import TOLERANCE, assert_all_close, in_float64, output_and_gradients


def make_inputs(device="cpu", key_dim=12, value_dim=12):
    shapes = {"query": (2, 5, 12), "key": (2, 7, key_dim), "value": (2, 7, value_dim)}
    inputs = {name: torch.randn(shape).to(device) for name, shape in shapes.items()}
    return {**inputs, "prior": torch.rand(2, 7).to(device) + 0.01}


def test_matches_multihead_attention(backend, device):
    layer = BiasedCrossAttention(12, 2, key_dim=6, value_dim=10, backend=backend, device=device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    peer = nn.MultiheadAttention(12, 2, kdim=6, vdim=10, batch_first=True, device=device, dtype=torch.float64)
    ours = layer.state_dict()
    peer.load_state_dict(
        {
            **{f"{x}_proj_weight": ours[f"{x}_proj.weight"] for x in "qkv"},
            **{name: ours[name] for name in ("out_proj.weight", "out_proj.bias")},
            "in_proj_bias": torch.cat([ours[f"{x}_proj.bias"] for x in "qkv"]),
        }
    )

    def exact(query, key, value, prior):
        return peer(query, key, value, key_padding_mask=prior.log())[0]

    inputs, d_out = make_inputs(device, 6, 10), torch.randn(2, 5, 12)
    expected = output_and_gradients(exact, in_float64(inputs), d_out)
    assert_all_close(output_and_gradients(layer, inputs, d_out), expected, TOLERANCE[torch.float32])


def test_value_defaults_to_key_and_log_prior_stands_in_for_prior():
    layer, (query, key, _, prior) = BiasedCrossAttention(12, 3, key_dim=6), make_inputs(key_dim=6).values()
    torch.testing.assert_close(layer(query, key, log_prior=prior.log()), layer(query, key, key, prior))


def test_head_sizes_bias_and_dtype():
    layer = BiasedCrossAttention(12, 5, head_dim=8, value_head_dim=4, bias=False, dtype=torch.float64)
    assert {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "q_proj.weight": (40, 12),
        "k_proj.weight": (40, 12),
        "v_proj.weight": (20, 12),
        "out_proj.weight": (12, 20),
    }
    out = layer(**in_float64(make_inputs()))
    assert (out.shape, out.dtype) == ((2, 5, 12), torch.float64)


def test_dropout_only_in_training():
    layer, inputs = BiasedCrossAttention(12, 3, dropout=0.5), make_inputs()
    assert not torch.equal(layer(**inputs), layer(**inputs))
    layer.eval()
    assert torch.equal(layer(**inputs), layer(**inputs))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty(batch, queries, keys):
    out = BiasedCrossAttention(12, 3)(torch.ones(batch, queries, 12), torch.ones(batch, keys, 12))
    assert torch.equal(out, torch.zeros(batch, queries, 12))


def test_compiles_under_autocast():
    layer, inputs, d_out = BiasedCrossAttention(12, 3), make_inputs(), torch.randn(2, 5, 12)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (output_and_gradients(module, inputs, d_out) for module in (compiled, layer))
    assert actual["output"].dtype == torch.bfloat16
    assert_all_close(actual, expected, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 5}, "must divide embed_dim"),
        ({"num_heads": 0}, "num_heads must be a positive"),
        ({"value_head_dim": 0}, "value_head_dim must be a positive"),
        ({"dropout": -0.1}, "dropout must be between"),
        ({"backend": "flash"}, "backend must be one of"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        BiasedCrossAttention(**{"embed_dim": 12, "num_heads": 3, **options})


@pytest.mark.parametrize("name", ["query", "key", "value", "prior"])
def test_bad_shapes_are_named(name):
    inputs = make_inputs()
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        BiasedCrossAttention(12, 3)(**{**inputs, name: inputs[name][..., 1:]})
