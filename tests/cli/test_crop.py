import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from fastcrop.cli import main
from fastcrop.training import Scorer, create_model, save_model
from tests.training.pictures import distance, save_cropper, scene
from tests.training.sampnet_samples import TINY_SAMPNET


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return str(save_cropper(tmp_path_factory.mktemp("weights") / "tiny.safetensors"))


@pytest.fixture
def crop(weights, tmp_path, monkeypatch, capsys):
    """Runs in a folder that holds a.png; returns the status, the output's lines and the errors' lines."""
    monkeypatch.chdir(tmp_path)
    scene().save("a.png")

    def run(*arguments):
        status = main(["crop", "--weights", weights, *map(str, arguments)])
        output, errors = (text.splitlines() for text in capsys.readouterr())
        return status, [json.loads(line) for line in output] if "--json" in arguments else output, errors

    return run


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_by_default_the_best_crop_is_saved_under_crops(crop):
    status, output, errors = crop("a.png")
    assert (status, errors, set(files())) == (0, [], {"a.png", "crops/a_crop1.png"})
    assert "crops/a_crop1.png" in output[1]


def test_json_alone_writes_nothing(crop):
    status, (record,), errors = crop("./a.png", "--json", "--top", 3)
    assert (status, errors, os.listdir()) == (0, [], ["a.png"])
    assert record | {"crops": None} == {"path": "./a.png", "width": 96, "height": 64, "crops": None}
    assert [set(found) for found in record["crops"]] == [{"box", "score"}] * 3


def test_json_names_the_files(crop):
    _, (record,), _ = crop("a.png", "--json", "--top", 2, "--aspect", "1:1", "--preview", "--out", "x/y")
    for found in record["crops"]:
        with Image.open(found["file"]) as saved:
            assert saved.width == saved.height
            assert distance(saved, scene().crop(found["box"])) == 0
    assert set(files()) == {"a.png", "x/y/a_crop1.png", "x/y/a_crop2.png", record["preview"]}


def test_each_crop_can_be_given_a_composition_score(crop):
    save_model(create_model("sampnet", **TINY_SAMPNET | {"width": 32}), "samp.safetensors")
    _, (record,), _ = crop("a.png", "--json", "--top", 2, "--score-weights", "samp.safetensors")
    expected = [Scorer("samp.safetensors")(scene().crop(found["box"])).score for found in record["crops"]]
    assert [found["composition"] for found in record["crops"]] == [round(score, 4) for score in expected]
    assert round(expected[0], 4) != round(expected[1], 4)


def test_unreadable_photographs_are_named_and_the_rest_are_done(crop):
    scene().save("z.JPG")
    Path("cut.jpg").write_bytes(Path("z.JPG").read_bytes()[:900])
    for name in "empty.png", "._a.png", "notes.txt":
        Path(name).touch()
    os.mkfifo("pipe.jpg")
    status, records, errors = crop(".", "missing.jpg", "--json", "--size", "10x40", "--out", "out")
    assert (status, [record["path"] for record in records]) == (1, ["./a.png", "./z.JPG"])
    assert [line.split(": ")[1] for line in errors] == [
        "./cut.jpg",
        "./empty.png",
        "./pipe.jpg",
        "missing.jpg",
    ]
    assert sorted(os.listdir("out")) == ["a_crop1.png", "z_crop1.jpg"]


def test_existing_files_are_replaced_only_when_asked(crop):
    Path("a_crop2.png").write_bytes(b"mine")
    before = files()
    status, _, (error,) = crop("a.png", "--top", 2, "--out", ".")
    assert (status, files()) == (1, before)
    assert "a_crop2.png exists; --overwrite" in error
    assert crop("a.png", "--top", 2, "--out", ".", "--overwrite")[0] == 0
    assert files()["a_crop2.png"] != b"mine"


def test_an_input_is_never_replaced(crop):
    scene(seed=1).save("a_crop1.png")
    Path("alias").symlink_to(".")
    before = files()
    status, _, (error,) = crop(".", "--out", "alias", "--overwrite")
    assert status == 1
    assert "is one of the inputs" in error
    assert before.items() < files().items()


def test_inputs_of_one_name_do_not_collide(crop):
    Path("other").mkdir()
    names = ["other/a.png", "other/A.png", "a.bmp", "a-2.png", f"{'é' * 120}1.png", f"{'é' * 120}2.png"]
    for seed, name in enumerate(names):
        scene(seed=seed).save(name)
    status, records, _ = crop("a.png", "a.png", *names, "--json", "--out", "out")
    saved = [record["crops"][0]["file"] for record in records]
    assert (status, len({name.lower() for name in saved}), len(os.listdir("out"))) == (0, 7, 7)
    assert (saved[0], saved[4]) == ("out/a_crop1.png", "out/a-2_crop1.png")


def test_odd_names_stay_text(crop):
    name = os.fsdecode(b"[bold]:smile:\x1b[2J\n\xff")
    scene().save(f"{name}.png")
    assert crop(f"{name}.png", "--json")[1][0]["path"] == f"{name}.png"
    _, output, (error,) = crop(f"{name}.png", f"{name}.jpg")
    assert len(output) == 2
    assert all(r"[bold]:smile:\x1b[2J\n\udcff" in line for line in [*output, error])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.png", "--aspect", "wide"], "aspect must be"),
        (["a.png", "--out", "a.png"], "a.png is a file"),
        (["a.png", "--device", "tpu"], "device 'tpu'"),
        (["empty"], "holds no photographs"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, crop):
    Path("empty").mkdir()
    status, output, (error,) = crop(*arguments)
    assert (status, output, list(files())) == (1, [], ["a.png"])
    assert message in error


def test_a_plain_install_starts_lightly_and_a_closed_pipe_is_quiet(weights, tmp_path):
    scene().save(tmp_path / "a.jpg")
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['cv2', 'scipy', 'pillow_heif']));"
        "from fastcrop.cli import main; status = main();"
        "assert not {'triton', 'torch._dynamo', 'sympy'} & set(sys.modules); sys.exit(status)"
    )
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["crop", tmp_path, "--json", "--aspect", "1:1", "--weights", weights, "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_real_photographs(crop, real_data):
    status, records, _ = crop(real_data / "photos", "--json", "--size", "64x64", "--out", "out")
    assert (status, len(records), len(os.listdir("out"))) == (0, 23, 23)
    sizes = {Path(record["path"]).stem: (record["width"], record["height"]) for record in records}
    assert sizes["Landscape_6"] == sizes["Landscape_1"] == (1800, 1200)
