import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from PIL import Image

from fastcrop.cli import main
from fastcrop.training import create_model, load_model, save_model
from fastcrop.training.crops.candidates import BoxSelector, grid_boxes
from fastcrop.training.crops.ranking_loss import ranking_loss
from fastcrop.training.crops.regions import CUES, RegionScorer, overlaps
from fastcrop.training.crops.teacher import encoders
from fastcrop.training.crops.teacher import recipe as teacher_recipe
from fastcrop.training.crops.teacher.network import CHANNELS
from fastcrop.training.crops.teacher.views import VIEW_DRAWS, Views
from fastcrop.training.data.boxes import iou, mirrored
from fastcrop.training.data.gaic import read_crops
from fastcrop.training.ranker import recipe
from fastcrop.training.ranker.network import RankerConfig
from tests.golden import fill
from tests.training.runs import contents, records, start
from tests.training.samples import make_gaic
from tests.training.teacher_samples import TEACHER, TINY_RANKER, make_gaic_and_teacher, use_colour_encoders


def test_candidates_are_gaics_own(real_data):
    size = Image.open(real_data / "GAIC/images/test/210333.jpg").size
    rated = read_crops(real_data / "GAIC/annotations/210333.txt", *size)[:, :4]
    assert len(candidates := grid_boxes(1)) == 90
    assert iou(rated[:, None], candidates).amax(1).min() > 0.99


def test_answer_lies_between_neighbouring_good_candidates():
    selector = BoxSelector()
    good = (torch.tensor([[left, top, 11, 11] for left, top in product((0, 1), (0, 1))]) + 0.5) / 12
    scores = 3 * (iou(selector.candidates[:, None], good).amax(1) > 0.999) + torch.linspace(0, 0.1, 90)
    corners, chances = selector(scores[None])
    assert (iou(corners[0, 0], good) >= 0.9).all()
    assert torch.equal(chances, chances.sort(descending=True).values)
    assert 0 <= chances.min() < 0.9 < chances.max() <= 1
    assert not chances.signbit().any()  # -0 would be printed


def test_overlaps_share_an_interval_among_cells():
    shares = overlaps(torch.tensor(0.1), torch.tensor(0.6), 4)
    torch.testing.assert_close(shares, torch.tensor([0.15, 0.25, 0.1, 0.0]))


def test_score_does_not_depend_on_the_maps_resolution():
    scorer, cues, size = RegionScorer(), torch.randn(2, 3, 5, CUES), torch.tensor([[3, 2], [1, 900]])
    corners = grid_boxes(1).expand(2, -1, -1)
    finer = cues.repeat_interleave(2, 1).repeat_interleave(3, 2)
    expected = scorer(cues, corners, size)
    torch.testing.assert_close(scorer(finer, corners, size), expected)
    assert not torch.allclose(scorer(cues.flip(1), corners, size), expected, atol=1e-3)


def test_mirrored_photograph_gets_mirrored_answers():
    model, images = create_model("ranker", **TINY_RANKER).eval(), torch.randn(2, 3, 24, 24)
    size, corners = torch.tensor([[4, 3], [3, 4]]), grid_boxes(1).expand(2, -1, -1)
    scores, importance = model.score(images, size, corners)
    other_scores, other_importance = model.score(images.flip(3), size, mirrored(corners))
    torch.testing.assert_close((other_scores, other_importance.flip(2)), (scores, importance))
    torch.testing.assert_close(importance.sum((1, 2)), torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_of_another_dtype_gives_the_same_answers(dtype):
    model, images = create_model("ranker", **TINY_RANKER).eval(), torch.randn(1, 3, 24, 24)
    size = torch.tensor([[70_000, 50_000]])  # past float16
    expected = model(images, size)
    with torch.autocast("cpu"):
        mixed = model(images, size)
    for ranking in mixed, model.to(dtype)(images.to(dtype), size):
        torch.testing.assert_close(ranking[1:], expected[1:], atol=0.03, rtol=0, check_dtype=False)


def test_a_released_ranker_file_gives_the_same_crop():
    model = load_model(Path(__file__).parents[1] / "formats/ranker_v1.safetensors")
    corners, scores, importance = model(fill.noise("input", (1, 3, 24, 24)), torch.tensor([[4, 3]]))
    actual = [*corners[0, 0].tolist(), *scores[0, [0, 9]].tolist(), importance[0, 0, 0].item()]
    assert actual == pytest.approx([0.29167, 0.04167, 0.95833, 0.95833, 0.94814, 0.79837, 0.05446], abs=1e-4)


def test_misuse_is_named():
    model, images = create_model("ranker", **TINY_RANKER), torch.randn(2, 3, 24, 24)
    for size in torch.tensor([4, 3]), torch.tensor([[4, 3]]), [[4, 3], [4, 3]]:
        with pytest.raises(ValueError, match=r"^size must be"):
            model(images, size)
    for noise in -1, torch.nan:
        with pytest.raises(ValueError, match=r"^noise must be"):
            create_model("teacher", noise=noise)


def test_ranking_loss_prefers_the_right_order_and_ignores_padding():
    wanted = torch.tensor([[2.0, 0.0, -1.0]])
    assert ranking_loss(wanted, wanted) < ranking_loss(wanted + 1, wanted) < ranking_loss(-wanted, wanted)
    scores = torch.tensor([[0.5, 1.0, 0.0, 99.0]], requires_grad=True)
    padded = ranking_loss(scores, torch.cat([wanted, torch.full((1, 1), -torch.inf)], 1))
    torch.testing.assert_close(padded, ranking_loss(scores[:, :3], wanted))
    gradient = torch.autograd.grad(padded, scores)[0][0]
    assert gradient[:3].isfinite().all()
    assert gradient[3] == 0


def test_views_of_pixels_and_maps_show_the_same_places():
    def places(side):
        axis = (torch.arange(side) + 0.5) / side
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1).expand(64, -1, -1, -1)
        return torch.cat([grid, torch.arange(64.0).view(-1, 1, 1, 1).expand(-1, side, side, 1)], -1)

    views = Views.draw(torch.rand(64, VIEW_DRAWS))
    fine, coarse = views.of(places(96), 24)[:, 1::3, 1::3], views.of(places(16), 8)
    torch.testing.assert_close(fine, coarse, atol=1 / 32, rtol=0)  # half a cell, at the border
    whole = torch.where(views.flipped.view(-1, 1, 1, 1), places(8).flip(2), places(8))
    same = (coarse - whole).abs().amax((1, 2, 3)) < 1e-4
    assert torch.equal(same, views.whole)
    assert 0 < views.whole.sum() < (coarse[..., 2].std((1, 2)) > 0.1).sum()  # some show two photographs


def test_projections_keep_the_principal_components():
    teacher = create_model("teacher")
    maps = {name: torch.randn(4, 8, 8, 20) @ torch.randn(20, count) + 3 for name, count in CHANNELS.items()}
    teacher.fit_projections(maps)
    cells = teacher.components(maps).flatten(0, 2)
    torch.testing.assert_close(cells.mean(0), torch.zeros(128), atol=1e-4, rtol=0)
    assert cells.var(0).mean().item() == pytest.approx(1, rel=1e-3)
    assert (cells.var(0) > 1e-3).sum() == 2 * 20


@pytest.fixture
def colours(monkeypatch, tmp_path):
    use_colour_encoders(monkeypatch)
    monkeypatch.setenv("FASTCROP_CACHE", str(tmp_path / "cache"))


def test_teacher_learns_the_raters_order_and_the_ranker_learns_from_it(colours, tmp_path):
    for labels in make_gaic(tmp_path, train=8, val=1).glob("annotations/*/*.txt"):  # raters who like sky
        boxes = [line.split()[:4] for line in labels.read_text().splitlines()]
        labels.write_text("".join(f"{' '.join(b)} {(80 - 4 * int(b[0]) - int(b[2])) / 8}\n" for b in boxes))
    config, schedule = teacher_recipe.PRESETS["default"]
    brief = {"epochs": 20, "warmup_steps": 0, "validate_every": 20}
    start(teacher_recipe.TeacherRecipe(tmp_path, config), tmp_path / "t", replace(schedule, **brief)).run()
    assert records(tmp_path / "t", "validation")[0]["validation"]["srcc"] > 0.8

    schedule = replace(recipe.PRESETS["default"].schedule, **brief)
    learning = recipe.RankerRecipe(tmp_path, RankerConfig(**TINY_RANKER), tmp_path / "t/last.safetensors")
    start(learning, tmp_path / "r", schedule).run()
    cues = [record["cues"] for record in records(tmp_path / "r")]
    assert sum(cues[-3:]) < 0.8 * sum(cues[:3])
    scorers = (load_model(tmp_path / name / "last.safetensors").scorer.state_dict() for name in "tr")
    torch.testing.assert_close(*scorers, rtol=0, atol=0)


def test_resuming_gives_the_very_same_files(colours, tmp_path):
    make_gaic_and_teacher(tmp_path)
    schedule = replace(recipe.PRESETS["default"].schedule, epochs=2, batch_size=3)
    learning = recipe.RankerRecipe(tmp_path, RankerConfig(**TINY_RANKER), tmp_path / TEACHER)
    start(learning, tmp_path / "whole", schedule).run()
    for limit in (1, 3, None):
        start(learning, tmp_path / "parts", schedule).run(limit)
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_commands_chain_from_teacher_to_crop(colours, tmp_path, capsys):
    data, teacher, ranker = (str(tmp_path / name) for name in ("GAIC", "teacher", "ranker"))
    make_gaic(tmp_path / "GAIC", train=3, test=2)
    assert main(["train", "teacher", "--data", data, "--out", teacher, "--epochs", "1"]) == 0
    options = ["--epochs", "1", "--image-size", "32", "--teacher-weights", f"{teacher}/best.safetensors"]
    assert main(["train", "ranker", "--data", data, "--out", ranker, *options]) == 0
    capsys.readouterr()
    weights = ["--weights", f"{ranker}/best.safetensors", "--json"]
    assert main(["eval", "aescrop", "--data", data, *weights]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 2
    assert main(["crop", f"{data}/images/test/test0.jpg", "--top", "2", *weights]) == 0
    assert len(json.loads(capsys.readouterr().out)["crops"]) == 2


def test_ranker_never_learns_from_an_untrained_teacher(tmp_path, capsys):
    command = ["train", "ranker", "--data", str(make_gaic(tmp_path, train=2)), "--out", str(tmp_path / "out")]
    save_model(create_model("ranker", **TINY_RANKER), tmp_path / "other.safetensors")
    for flags in ([], ["--teacher-weights", str(tmp_path / "other.safetensors")]):
        assert main(command + flags) == 1
        assert "fastcrop train teacher" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_pretrained_encoders_tell_a_subject_from_its_ground(monkeypatch):
    pytest.importorskip("transformers", reason="needs the teacher extra")
    from huggingface_hub import try_to_load_from_cache

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for model in "facebook/dinov2-small", "timm/resnet18.tv_in1k":
        if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
            pytest.skip(f"needs {model}, which `fastcrop train teacher` downloads")
    photo = Image.new("RGB", (320, 160), "skyblue")
    photo.paste(Image.effect_mandelbrot((80, 80), (-2, -1.5, 1, 1.5), 50), (240, 0))
    arrays = encoders.encode(photo)
    assert arrays["size"].tolist() == [320, 160]
    for name, channels in CHANNELS.items():
        cells = arrays[name].float()
        assert cells.shape == (encoders.CELLS, encoders.CELLS, channels)
        assert (cells[4, 14] - cells[10, 6]).norm() > 1.5 * (cells[12, 4] - cells[10, 6]).norm()
