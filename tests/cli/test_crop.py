import gc
import io
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from PIL import Image

from fastcrop.cli import main
from fastcrop.training import Cropper, Scorer, create_model, save_model
from tests.training.pictures import distance, save_cropper, scene, torch_threads
from tests.training.sampnet_samples import TINY_SAMPNET


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return str(save_cropper(tmp_path_factory.mktemp("weights") / "tiny.safetensors"))


@pytest.fixture
def crop(weights, tmp_path, monkeypatch, capsys):
    """Runs beside a.png; returns the status, the output's lines, and the errors' lines but for the count."""
    monkeypatch.chdir(tmp_path)
    scene().save("a.png")

    def run(*arguments):
        status = main(["crop", "--weights", weights, *map(str, arguments)])
        output, errors = (text.splitlines() for text in capsys.readouterr())
        run.count = errors.pop().split(": ")[1] if errors[-1].endswith(" failed") else None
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
    assert crop.count == "2 done, 1 skipped, 4 failed"
    assert [line.split(": ")[1] for line in errors] == [
        "./notes.txt",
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
    status, _, (error,) = crop("a.png", "a_crop1.png", "--out", "alias", "--overwrite")
    assert status == 1
    assert "is one of the inputs" in error
    assert before.items() < files().items()


def test_inputs_of_one_name_do_not_collide(crop):
    Path("other").mkdir()
    names = ["other/a.png", "other/A.png", "a.bmp", "a-2.png", f"{'é' * 120}1.png", f"{'é' * 120}2.png"]
    for seed, name in enumerate(names):
        scene(seed=seed).save(name)
    status, records, _ = crop("a.png", "a.png", "./a.png", *names, "--json", "--out", "out")
    saved = [record["crops"][0]["file"] for record in records]
    assert (status, len({name.lower() for name in saved}), len(os.listdir("out"))) == (0, 7, 7)
    assert (saved[0], saved[4]) == ("out/a_crop1.png", "out/a-2_crop1.png")


def make_days():
    for seed, day in enumerate(["day1", "day2"]):
        Path(day).mkdir()
        scene(seed=seed).save(f"{day}/IMG.png")


def test_another_photographs_crops_are_never_replaced_and_no_stale_ranks_are_left(crop):
    make_days()
    crop("day1", "day2", "--top", 3, "--preview")
    Path("crops/IMG-2_crop9.png").write_bytes(b"mine")
    before = files()
    scene(seed=7).save("day2/IMG.png")  # an edited photograph is still the same one
    assert crop("day2", "--overwrite", "--preview")[0] == 0
    changed = {name for name, _ in before.items() - files().items() if name.startswith("crops")}
    assert changed == {f"crops/IMG-2_{end}" for end in ("crop1.png", "crop2.png", "crop3.png", "preview.jpg")}
    assert set(before) - set(files()) == {"crops/IMG-2_crop2.png", "crops/IMG-2_crop3.png"}


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "avif", "tiff", "gif"])
def test_a_photograph_finds_its_name_again_in_any_order_and_after_a_move(format, crop):
    def saved(*arguments):
        _, records, _ = crop(*arguments, "--json", "--out", "out", "--overwrite", "--format", format)
        return [Path(record["crops"][0]["file"]).stem for record in records]

    make_days()
    assert saved("day2") + saved("day1") == ["IMG_crop1", "IMG-2_crop1"]
    Path("day1").rename("moved")
    assert saved("moved", "day2") == ["IMG-2_crop1", "IMG_crop1"]


def test_a_crop_that_was_renamed_over_anothers_is_not_replaced(crop):
    make_days()
    crop("day1", "day2", "--top", 2)
    Path("crops/IMG-2_crop2.png").replace("crops/IMG_crop2.png")
    status, _, (error,) = crop("day1", "--top", 2, "--overwrite")
    assert (status, "made from another photograph" in error) == (1, True)


def test_a_job_resumes_with_what_is_missing(crop):
    make_days()
    job = ["day1", "day2", "a.png", "--top", 2, "--skip-existing"]
    crop(*job)
    whole, untouched = files(), os.stat("crops/IMG-2_crop1.png").st_ino
    for name in "IMG-2_crop2.png", "a_crop1.png", "a_crop2.png":
        os.remove(f"crops/{name}")
    assert (crop(*job)[0], crop.count, files()) == (0, "2 done, 1 skipped, 0 failed", whole)
    assert os.stat("crops/IMG-2_crop1.png").st_ino == untouched
    assert (crop(*job, "--aspect", "1:1")[0], crop.count) == (1, "0 done, 0 skipped, 3 failed")
    scene(seed=7).save("a.png")
    assert (crop(*job, "--overwrite")[0], crop.count) == (0, "1 done, 2 skipped, 0 failed")


def test_a_file_without_a_mark_is_skipped_only_if_it_is_a_whole_picture(crop):
    scene().save("a_crop1.png")
    job = ["a.png", "--out", ".", "--skip-existing"]
    assert (crop(*job)[0], crop.count) == (0, "0 done, 1 skipped, 0 failed")
    for length in 200, 0:
        os.truncate("a_crop1.png", length)
        status, _, (error,) = crop(*job)
        assert (status, "is damaged" in error) == (1, True)
    assert (crop(*job, "--overwrite")[0], crop.count) == (0, "1 done, 0 skipped, 0 failed")


def test_what_a_folder_holds_besides_is_named_or_mirrored(crop):
    Path("sub/deep").mkdir(parents=True)
    Path("sub/loop").symlink_to("..")
    Path("raw.CR3").touch()
    scene().save("sub/deep/a.mpo", save_all=True, append_images=[scene(seed=1)])
    _, _, errors = crop(".")
    assert (crop.count, "RAW" in errors[0], "--recursive" in errors[1]) == (
        "1 done, 2 skipped, 0 failed",
        True,
        True,
    )
    status, _, errors = crop(".", "--recursive", "--overwrite")
    assert (status, crop.count) == (0, "2 done (1 with something left out), 3 skipped, 0 failed")
    assert errors[-1].endswith("a.mpo: saved without 1 more picture")
    assert {name for name in files() if "crop1" in name} == {
        "crops/a_crop1.png",
        "crops/sub/deep/a_crop1.jpg",
    }


def test_crops_saved_beside_their_photographs_are_not_cropped_again(crop):
    for _ in range(2):
        assert crop(".", "--out", ".", "--overwrite")[0] == 0
    assert set(files()) == {"a.png", "a_crop1.png"}


def test_several_shapes_are_those_of_separate_runs_with_or_without_saving(crop):
    scene(1400, 1203).save("b.jpg")
    shapes = [["--size", "40x40"], ["--size", "900x300"], ["--aspect", "9:16"]]
    together = ["b.jpg", "a.png", "--json", "--aspect", "1:1", *(word for shape in shapes for word in shape)]
    _, (record, _), _ = crop(*together, "--out", "one")
    alone = [crop("b.jpg", "--json", *shape)[1][0]["crops"][0]["box"] for shape in shapes]
    assert [found["box"] for found in record["crops"]] == alone
    assert [(found["shape"], found["file"], Image.open(found["file"]).size) for found in record["crops"]] == [
        ("40x40", "one/b_crop1_40x40.jpg", (40, 40)),
        ("900x300", "one/b_crop1_900x300.jpg", (900, 300)),
        ("9:16", "one/b_crop1_9-16.jpg", (alone[2][2] - alone[2][0], alone[2][3] - alone[2][1])),
    ]
    with torch_threads(4):
        crop(*together, "--out", "four")
    assert {name[3:]: data for name, data in files().items() if name.startswith("one")} == {
        name[4:]: data for name, data in files().items() if name.startswith("four")
    }


def test_a_pack_shot_at_its_own_size_comes_out_whole_and_enlarging_can_be_forbidden(crop, weights):
    for options in ["--size", "96x64"], ["--size", "192x128", "--no-enlarge"]:
        crop("a.png", "--overwrite", *options)
        assert distance(Image.open("crops/a_crop1.png"), scene()) == 0
    crop("a.png", "--overwrite", "--size", "192x128")
    assert next(Cropper(weights)("a.png", size="192x128").files())[1] == files()["crops/a_crop1.png"]


def test_standard_input_goes_to_standard_output_or_a_named_file(weights, tmp_path, monkeypatch, capsysbinary):
    def run(*arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("a.png").read_bytes())))
        return main(["crop", "-", "--weights", weights, "--size", "30x20", *arguments])

    monkeypatch.chdir(tmp_path)
    scene().save("a.png")
    assert run("--format", "webp") == 0
    piped = capsysbinary.readouterr().out
    assert (Image.open(io.BytesIO(piped)).format, list(files())) == ("WEBP", ["a.png"])
    assert [run("-o", "x/b.webp"), run("-o", "x/b.webp"), run("-o", "x/b.webp", "--overwrite")] == [0, 1, 0]
    assert run("--out", "y", "--format", "webp") == 0
    assert files()["x/b.webp"] == files()["y/stdin_crop1.webp"] == piped


def test_no_pixels_outlive_their_photograph(crop, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def peak(count):
        Path(str(count)).mkdir()
        for index in range(count):
            os.link("b.bmp", f"{count}/{index}.bmp")
        gc.collect()
        tracemalloc.start()
        assert crop(count, "--size", "8x8", "--out", f"out{count}")[0] == 0
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    scene(400, 300).save("b.bmp")
    assert peak(48) < peak(24) + 8 * 400 * 300 * 3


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
        (["a.png", "--format", "eps"], "format must be one of"),
        (["a.png", "--quality", "0"], "quality must be from 1 to 100"),
        (["a.png", "--format", "png", "--quality", "50"], "quality is for"),
        (["a.png", "--focus", "97,1"], "a.png: focus 97,1 is not inside its 96x64"),
        (["a.png", "--keep", "5,5,1,9"], "keep must be"),
        (["a.png", "--keep", "0,0,90,9", "--aspect", "1:1"], "a.png: keep 0,0,90,9 does not fit"),
        (["a.png", "--json", "--skip-existing"], "needs files to look for"),
        (["a.png", "-o", "b.png", "--top", "2"], "one file holds one crop"),
        (["a.png", "-o", "b.png", "--format", "jpeg"], "does not match"),
        (["a.png", "-o", "empty"], "is not a file"),
        (["a.png", "-o", "new/"], "is not a file"),
        (["missing.png", "-o", "a.png", "--overwrite"], "missing.png: cannot be read"),
        (["a.png", "-o", "-", "--json"], "carries --json"),
        (["a.png", "-o", "./a.png", "--overwrite"], "is the photograph itself"),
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
