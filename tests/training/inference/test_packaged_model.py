"""The packaged model, which is also a sample of an anchored AesCrop's weight file."""

import json

from PIL import Image, ImageDraw

from fastcrop.cli import main
from fastcrop.training import Cropper
from fastcrop.training.aescrop.evaluation import evaluate_cropper
from fastcrop.training.inference.proposals import PACKAGED


def test_is_small():
    assert PACKAGED.stat().st_size <= 10**7


def test_narrow_crop_follows_the_subject():
    cropper = Cropper()
    for x in (180, 720):
        photo = Image.new("RGB", (900, 600), "lightsteelblue")
        draw = ImageDraw.Draw(photo)
        draw.rectangle((0, 400, 900, 600), "darkkhaki")
        draw.rectangle((x - 25, 290, x + 25, 460), "darkred")
        draw.ellipse((x - 22, 240, x + 22, 290), "sienna")
        left, _, right, _ = cropper(photo, aspect="2:3").crops[0].box
        assert left < x - 25 < x + 25 < right


def test_beats_the_constant_box_on_photographs_it_has_not_seen(real_data):
    report = evaluate_cropper(Cropper().model, real_data / "GAIC")
    assert report.figures["acc_mean"] > report.baselines["constant box"]["acc_mean"]


def test_command_needs_no_weights(real_data, tmp_path, capsys):
    assert (
        main(["crop", str(real_data / "photos"), "--size", "100x400", "--json", "--out", str(tmp_path)]) == 0
    )
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == len(list((real_data / "photos").iterdir()))
    assert {Image.open(line["crops"][0]["file"]).size for line in lines} == {(100, 400)}
