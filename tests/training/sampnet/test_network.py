from dataclasses import asdict

import pytest
import torch

from fastcrop.bench.peers import sampnet as sampnet_peer
from fastcrop.training import create_model, load_model, save_model
from fastcrop.training.backbones.pretrained import pretrained_resnet
from fastcrop.training.backbones.resnet import fold_batch_norms
from fastcrop.training.data.cadb import Labels
from fastcrop.training.sampnet.checkpoint import load_sampnet
from fastcrop.training.sampnet.loss import score_losses
from fastcrop.training.sampnet.patterns import PATTERNS
from fastcrop.training.sampnet.pooling import pool_saliency
from fastcrop.training.sampnet.presets import PRESETS
from tests.golden import fill
from tests.golden.files import TOLERANCE, read_golden
from tests.numerics import assert_all_close, relative_error
from tests.training.sampnet_samples import TINY_SAMPNET


def tiny(**overrides):
    return create_model("sampnet", **TINY_SAMPNET | overrides)


def inputs(size=56, dtype=torch.float32):
    return torch.randn(3, 3, size, size, dtype=dtype), torch.rand(3, 1, 224, 224, dtype=dtype)


def labels(dtype=torch.float32):
    attributes = torch.randint(-1, 2, (3, 6)) * torch.tensor([0, 1, 0.2, 0.4, 0.6, 0.8], dtype=dtype)
    distributions = torch.randn(3, 5, dtype=dtype).softmax(1)
    return Labels(distributions, torch.ones(3), attributes, torch.rand(3, dtype=dtype))


def test_the_authors_file_gives_their_outputs(tmp_path):
    expected, case = read_golden("sampnet")
    torch.save(fill.state_dict(case["shapes"]), tmp_path / "samp_net.pth")
    model = load_sampnet(tmp_path / "samp_net.pth")
    (tmp_path / "samp_net.pth").unlink()
    assert {name: list(tensor.shape) for name, tensor in model.state_dict().items()} == case["shapes"]
    assert sum(parameter.numel() for parameter in model.parameters()) == 45_832_256

    image = fill.noise("input", case["input_shape"])
    saliency = fill.noise("saliency", (len(image), 1, 224, 224)).sigmoid()
    expected["distribution"].log_()
    for _ in ("as loaded", "folded"):
        with torch.no_grad():
            outputs = model(image, saliency)._asdict()
        outputs["distribution"].log_()
        assert_all_close(outputs, expected, TOLERANCE)
        fold_batch_norms(model)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())


@pytest.mark.skipif(not sampnet_peer.is_installed(), reason="needs the authors' SAMPNet folder on PYTHONPATH")
@pytest.mark.parametrize(
    "options",
    [
        *(asdict(PRESETS[name].config) for name in ("paper", "row1", "row3", "row4", "row6", "row8", "row9")),
        {"patterns": ()},
    ],
)
def test_outputs_losses_and_gradients_match_the_authors_code(options):
    ours = create_model("sampnet", **options | {"dropout": 0}).double()
    config = ours.config
    theirs = sampnet_peer.model(
        dropout=0,
        pool_dropout=0,
        pattern_list=[(list(PATTERNS).index(name) + 1) % 9 for name in config.patterns],
        use_multipattern=bool(config.patterns),
        use_pattern_weight=config.pattern_weights,
        use_saliency=config.saliency,
        use_attribute=config.attributes,
        use_channel_attention=config.attentional_fusion,
    ).double()
    ours.load_state_dict(theirs.state_dict())
    batch, truth, network = inputs(224, torch.float64), labels(torch.float64), sampnet_peer.load().network

    def results(model, outputs, loss):
        loss.backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        return {index: x for index, x in enumerate([*outputs, loss]) if x is not None} | gradients

    wanted = theirs(*batch)
    loss = network.EMDLoss()(truth.distributions, wanted[2], truth.weights)
    if config.attributes:
        loss = loss + network.AttributeLoss()(truth.attributes, wanted[1])
    outputs = ours(*batch)
    actual = results(ours, outputs, score_losses(outputs, truth)["loss"])
    assert_all_close(actual, results(theirs, wanted, loss), 1e-10)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_trains_all_of_its_weights_and_is_saved_whole(name, tmp_path):
    model, batch = tiny(**asdict(PRESETS[name].config) | TINY_SAMPNET | {"width": 16}).eval(), inputs()
    outputs = model(*batch)
    assert (outputs.pattern_logits is not None) == model.config.pattern_weights
    assert (outputs.attributes is not None) == model.config.attributes
    score_losses(outputs, labels())["loss"].backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or p.grad.isnan().any()] == []
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert loaded.config == model.config
    assert torch.equal(loaded(*batch).distribution, outputs.distribution)


def test_a_lone_small_photograph_can_be_trained_on():
    model = create_model("sampnet", image_size=32, width=4, saliency=False)
    model(fill.noise("image", (1, 3, 32, 32))).distribution[0, 0].backward()
    assert model.backbone[0].weight.grad.isfinite().all()


def test_table_rows_are_all_different():
    rows = [PRESETS[f"row{number}"] for number in range(1, 10)] + [PRESETS["paper"]]
    assert len({(row.config, row.settings.get("weighted_emd", True)) for row in rows}) == 10


def test_pooled_saliency_gives_the_same_result():
    model, (image, saliency) = tiny().eval(), inputs(size=40)
    assert torch.equal(model(image, saliency).attributes, model(image, pool_saliency(saliency)).attributes)


def test_mixed_precision_keeps_the_distribution_in_float32():
    model, batch = tiny().eval(), inputs()
    with torch.autocast("cpu", torch.bfloat16):
        distribution = model(*batch).distribution
    assert distribution.dtype == torch.float32
    assert relative_error(distribution, model(*batch).distribution) < 2.5e-2


def test_a_training_step_reads_nothing_back():
    """A tensor on the meta device has no values to read."""
    with torch.device("meta"):
        model = create_model("sampnet")
        loss = score_losses(model(*inputs(224)), labels())["loss"]
    loss.backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet50"}, "backbone must be one of resnet18, vmamba"),
        ({"patterns": ["thirds", "spiral"]}, "patterns must be distinct, from top_bottom"),
        ({"patterns": ["thirds", "thirds"]}, "patterns must be distinct"),
        ({"scales": (1, 0.5)}, "scales replace the patterns"),
        ({"patterns": (), "scales": (0,)}, "scales must be"),
        ({"image_size": 8}, "image_size must be"),
        ({"width": 1}, "width must be"),
        ({"dropout": 1}, "dropout must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tiny(**options)


@pytest.mark.parametrize(
    ("saliency", "message"),
    [
        (None, "is needed"),
        (torch.ones(3, 1, 112, 112), "must be 224x224"),
        (torch.ones(2, 1, 56, 56), "shape"),
    ],
)
def test_bad_saliency_is_named(saliency, message):
    with pytest.raises(ValueError, match=f"saliency.*{message}"):
        tiny()(inputs()[0], saliency)


def test_other_files_are_refused(tmp_path):
    save_model(create_model("vmamba", width=4, depths=(1,)), tmp_path / "other.safetensors")
    torch.save({"model": tmp_path}, tmp_path / "objects.pth")
    with pytest.raises(ValueError, match="type vmamba, not SAMP-Net"):
        load_sampnet(tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="holds another model"):
        pretrained_resnet(tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="not safe to load"):
        load_sampnet(tmp_path / "objects.pth")
