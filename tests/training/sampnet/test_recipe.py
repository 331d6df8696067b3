import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from fastcrop.cli import main
from fastcrop.training import Scorer, create_model, load_model
from fastcrop.training.backbones.resnet import ResNet18
from fastcrop.training.data import cadb
from fastcrop.training.inference.proposals import PACKAGED
from fastcrop.training.sampnet import inputs
from fastcrop.training.sampnet.loss import score_losses
from fastcrop.training.sampnet.network import SAMPNetConfig
from fastcrop.training.sampnet.presets import PRESETS
from fastcrop.training.sampnet.recipe import ScoreRecipe
from tests.training.samples import make_gaic
from tests.training.sampnet_samples import TINY_SAMPNET, make_cadb
from tools import cadb_stand_in


@pytest.fixture
def root(tmp_path):
    return make_cadb(tmp_path / "CADB", train=14, test=8)


@pytest.fixture
def train(root, tmp_path):
    options = tmp_path / "tiny.json"
    changes = {
        "model": {"config": TINY_SAMPNET | {"image_size": 32, "width": 16}},
        "schedule": {"warmup_steps": 0},
    }
    options.write_text(json.dumps(changes))

    def run(*flags, out="run"):
        files = ["--data", root, "--out", tmp_path / out, "--options", options, "--from-scratch"]
        return main(["train", "sampnet", "--preset", "small-vmamba", *map(str, [*files, *flags])])

    return run


def test_it_learns_without_the_test_images_and_evaluation_agrees_with_scoring(train, root, tmp_path, capsys):
    tested = cadb.image_paths(root, cadb.list_split(root, "test"))
    hidden = [path.rename(path.with_suffix(".hidden")) for path in tested]
    rates = "--learning-rate", 0.01, "--backbone-learning-rate", 0.01
    assert train("--no-saliency", "--epochs", 50, "--validate-every", 50, *rates) == 0
    for path in hidden:
        path.rename(path.with_suffix(".jpg"))
    capsys.readouterr()

    weights = tmp_path / "run" / "best.safetensors"
    assert main(["eval", "sampnet", "--data", str(root), "--weights", str(weights), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["images"] == 8
    assert record["lcc"] > 0.7
    assert record["emd"] < record["baselines"]["constant"]["emd"]
    scores = torch.tensor([result.score for _, result in Scorer(weights).map(tested)])
    means = cadb.read_labels(root, [path.name for path in tested]).means
    assert record["mse"] == pytest.approx((scores - means).square().mean().item(), rel=1e-4)


def test_saliency_is_computed_once_and_a_resumed_run_is_the_same(train, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCROP_CACHE", str(tmp_path / "cache"))
    calls, compute = [], inputs.spectral_saliency
    monkeypatch.setattr(inputs, "spectral_saliency", lambda photo: calls.append(photo) or compute(photo))
    for out, stop in ("a", []), ("b", ["--max-steps", 1]), ("b", []):
        assert train("--epochs", 2, *stop, out=out) == 0
    assert len(calls) == 14
    torch.testing.assert_close(
        *(load_file(tmp_path / out / "last.safetensors") for out in "ab"), rtol=0, atol=0
    )


def test_missing_weights_stop_the_run_until_beta_is_one(train, root, tmp_path, capsys):
    (root / cadb.WEIGHTS_FILE).unlink()
    assert train() == 1
    assert "--no-weighted-emd" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    assert train("--no-weighted-emd", "--no-saliency", "--patterns", "thirds", "cross", "--max-steps", 1) == 0
    config = Scorer(tmp_path / "run" / "last.safetensors").model.config
    assert (config.saliency, config.patterns) == (False, ("thirds", "cross"))


def test_the_parts_of_a_step_add_up_to_its_loss(root):
    recipe = ScoreRecipe(root, SAMPNetConfig(**TINY_SAMPNET), from_scratch=True)
    model, data, indices = recipe.build_model().eval(), recipe.load("train"), torch.arange(7)
    totals = {"examples": torch.tensor(7), "rated": data.counts["rated"][indices].sum(0)}
    parts = [recipe.losses(model, data.batch(part) | totals)["loss"] for part in indices.split(4)]
    labels = cadb.read_labels(root, data.names[:7], attributes=True, weights=True)
    torch.testing.assert_close(
        sum(parts), score_losses(inputs.assess(model, data.batch(indices)), labels)["loss"]
    )


def test_the_backbone_is_never_random_unasked(root, tmp_path, monkeypatch):
    config, imagenet = SAMPNetConfig(width=2), ResNet18().state_dict()
    save_file(imagenet, tmp_path / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: str(tmp_path / file))
    assert torch.equal(ScoreRecipe(root, config).build_model().backbone[0].weight, imagenet["conv1.weight"])
    (tmp_path / "model.safetensors").unlink()

    def offline(name, file):
        raise RuntimeError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(OSError, match=r"timm/resnet18\.tv_in1k.*--backbone-weights"):
        ScoreRecipe(root, config).build_model()

    config = replace(config, backbone=TINY_SAMPNET["backbone"])
    source = create_model("vmamba", **TINY_SAMPNET["backbone"])
    with pytest.raises(ValueError, match="--backbone-weights FILE, or --from-scratch"):
        ScoreRecipe(root, config).build_model()
    torch.save({"model": source.state_dict()}, tmp_path / "vmamba.pth")
    model = ScoreRecipe(root, config, tmp_path / "vmamba.pth").build_model()
    torch.testing.assert_close(model.backbone.layers.state_dict(), source.layers.state_dict())


def test_the_stand_in_keeps_each_photograph_in_one_split_with_its_ratings(tmp_path, capsys):
    source, out = make_gaic(tmp_path / "GAIC", train=4, test=2), tmp_path / "stand-in"
    cadb_stand_in.main([str(source), str(out), "--crops", "3"])
    assert "9 train, 3 val, 6 test" in capsys.readouterr().out
    splits = [cadb.list_split(out, split) for split in ("train", "val", "test")]
    photographs = [photo for names in splits for photo in {name.split("_")[0] for name in names}]
    assert len(photographs) == len(set(photographs)) == 6

    labels = cadb.read_labels(out, splits[2])
    torch.testing.assert_close(labels.distributions @ torch.arange(1.0, 6), labels.means)
    for path, mean in zip(cadb.image_paths(out, splits[2]), labels.means, strict=True):
        photo, line = path.stem.split("_")
        text = (source / "annotations" / f"{photo}.txt").read_text().splitlines()[int(line)]
        top, left, bottom, right, score = map(float, text.split())
        assert (*inputs.read_photo(path).size, mean.item()) == pytest.approx(
            (right - left, bottom - top, score)
        )
    with pytest.raises(SystemExit):
        cadb_stand_in.main([str(source), str(out)])


def test_a_vmamba_can_start_from_the_starter_models(root):
    config = PRESETS["small-vmamba"].config
    backbone = ScoreRecipe(root, config, PACKAGED).build_model().backbone
    torch.testing.assert_close(backbone.state_dict(), load_model(PACKAGED).backbone.state_dict())
