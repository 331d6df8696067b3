import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fastcrop.cli import main
from fastcrop.training import Scorer, create_model, load_model, save_model
from fastcrop.training.inference.score_preview import LINES, draw_preview
from fastcrop.training.photos import normalise, read_photo, square_pixels
from fastcrop.training.saliency import spectral_saliency
from fastcrop.training.sampnet.network import ATTRIBUTES
from fastcrop.training.sampnet.patterns import PAPER_PATTERNS, PATTERNS
from tests.golden import fill
from tests.training.sampnet_samples import TINY_SAMPNET, make_cadb


def save_tiny(path, **options):
    model = create_model("sampnet", **TINY_SAMPNET | {"width": 16} | options)
    model.load_state_dict(fill.state_dict({name: t.shape for name, t in model.state_dict().items()}))
    save_model(model, path)
    return path


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("weights") / "tiny.safetensors")


@pytest.fixture
def folder(tmp_path):
    return make_cadb(tmp_path, train=4, test=1) / "images"


@pytest.fixture
def score(weights, capsys):
    def run(*arguments, status=0):
        assert main(["score", "--weights", str(weights), *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def records(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_json_holds_the_models_answer_for_each_photograph(score, weights, folder):
    lines, model = records(score(folder, "--json")), load_model(weights)
    assert [line["path"] for line in lines] == [str(path) for path in sorted(folder.iterdir())]
    assert len({line["score"] for line in lines}) == 5
    for line in lines:
        photo = read_photo(line["path"])
        logits, attributes, shares = model(
            normalise(square_pixels(photo, 56)[None]), spectral_saliency(photo)[None]
        )
        expected = {
            "score": sum(level * share for level, share in enumerate(shares[0].tolist(), start=1)),
            "distribution": shares[0].tolist(),
            "attributes": dict(zip(ATTRIBUTES, attributes[0].tolist(), strict=True)),
            "patterns": dict(zip(PAPER_PATTERNS, logits[0].softmax(0).tolist(), strict=True)),
        }
        for name, value in expected.items():
            assert line[name] == pytest.approx(value, abs=1e-4)


def test_sorting_puts_the_best_first(score, folder):
    best_first = sorted(records(score(folder, "--json")), key=lambda line: -line["score"])
    assert records(score(folder, "--json", "--sort")) == best_first
    expected = [f"{line['score']:.2f} of 5  {line['path']}" for line in best_first]
    assert score(folder, "--sort").out.splitlines() == expected


@pytest.mark.parametrize("options", [[], ["--sort"]])
def test_a_bad_file_is_named_and_the_rest_are_scored(score, folder, options):
    (folder / "3.jpg").write_text("not a photograph")
    output = score(folder, "--json", *options, status=1)
    assert len(records(output)) == 4
    assert "3.jpg: cannot be read" in output.err


def test_files_are_found_and_counted_as_for_cropping(score, folder, tmp_path):
    (folder / "raw.dng").touch()
    output = score(folder.parent, "--recursive", "--json", "--out", tmp_path / "out")
    assert records(output)[0]["preview"].startswith(str(tmp_path / "out" / "images"))
    assert "raw.dng: skipped" in output.err
    assert output.err.splitlines()[-1].startswith("fastcrop score: 5 done, ")


def test_pictures_replace_nothing_unasked(score, folder, tmp_path):
    photo, picture = folder / "1.jpg", tmp_path / "out" / "1_score.jpg"
    shown = score(photo, "--out", picture.parent).out
    assert all(word in shown for word in ("of 5", "ratings", "patterns", "rule_of_thirds", str(picture)))
    assert Image.open(picture).width > 1280
    assert "--overwrite" in score(photo, "--out", picture.parent, status=1).err
    shutil.copy(photo, picture)
    assert (
        "is one of the inputs" in score(photo, picture, "--out", picture.parent, "--overwrite", status=1).err
    )
    assert picture.read_bytes() == photo.read_bytes()


def test_the_picture_draws_the_pattern():
    assert LINES.keys() == PATTERNS.keys()
    picture = draw_preview(Image.new("RGB", (60, 60), "grey"), 3, "thirds", {"thirds": 1})
    white_columns = (np.asarray(picture)[-10, :640] == 255).all(1).nonzero()[0]
    assert white_columns.tolist() == [212, 213, 214, 425, 426, 427]


def test_absent_weights_are_named(folder, capsys):
    assert main(["score", str(folder), "--weights", "absent.pth"]) == 1
    assert "no weights file at absent.pth" in capsys.readouterr().err


def test_scorer_takes_images_files_and_folders_alike(weights, folder):
    scorer = Scorer(weights, batch_size=2)
    photo = read_photo(folder / "3.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    results = dict(scorer.map(folder))
    for result in scorer(photo), scorer(folder / "3.jpg"), results[str(folder / "turned.png")]:
        assert result.distribution == pytest.approx(results[str(folder / "3.jpg")].distribution, abs=1e-5)
    assert 1 <= scorer(Image.new("L", (1, 1))).score <= 5
    with pytest.raises(ValueError, match=r"Scorer\.map"):
        scorer(folder)
    with pytest.raises(ValueError, match=r"absent\.jpg"):
        scorer(folder / "absent.jpg")


def test_a_model_reports_only_what_it_learnt(folder, tmp_path):
    plain = save_tiny(tmp_path / "plain.safetensors", patterns=(), saliency=False, attributes=False)
    result = Scorer(plain)(folder / "1.jpg")
    assert (result.attributes, result.patterns, result.dominant_pattern) == ({}, {}, None)
    assert result.preview(folder / "1.jpg").mode == "RGB"


def test_damaged_weights_give_no_score(weights, folder):
    scorer = Scorer(weights)
    torch.nn.init.constant_(scorer.model.com_pred_layer[-1].weight, torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        scorer(folder / "1.jpg")
