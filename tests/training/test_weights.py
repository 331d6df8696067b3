import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from fastcrop.training import create_model, load_model, save_model
from tests.golden import fill
from tests.training.samples import TINY_AESCROP, TINY_BACKBONE


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize(
    ("name", "options"),
    [("vanilla_vmamba_tiny", TINY_BACKBONE), ("aescrop", TINY_AESCROP | {"prior": "mcab"})],
)
def test_file_alone_rebuilds_the_model(tmp_path, name, options, dtype):
    model = create_model(name, **options)
    save_model(model, tmp_path / "model.safetensors", dtype=dtype)
    loaded = load_model(tmp_path / "model.safetensors")
    assert loaded.config == model.config
    assert not loaded.training
    torch.testing.assert_close(loaded.state_dict(), model.to(dtype).float().state_dict(), rtol=0, atol=0)


def test_weights_of_format_1_give_the_same_crop():
    model = load_model(Path(__file__).parent / "formats/weights_v1.safetensors")
    corners, scores = model(fill.noise("input", (1, 3, 24, 24))).ranked()
    assert [*corners[0, 0].tolist(), scores[0, 0].item()] == pytest.approx(
        [0.0, 0.18144, 0.7262, 0.87381, 0.77443], abs=1e-4
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, "is not a fastcrop weights file"),
        ({"format": "fastcrop-checkpoint", "version": 1}, "is not a fastcrop weights file"),
        ({"format": "fastcrop-weights", "version": 99}, "has format version 99.*upgrade"),
        ({"format": "fastcrop-weights", "version": 1, "architecture": "x", "config": {}}, "of type x, not"),
    ],
)
def test_other_files_are_refused(tmp_path, record, message):
    save_file(
        {"x": torch.zeros(1)}, tmp_path / "other.safetensors", record and {"fastcrop": json.dumps(record)}
    )
    with pytest.raises(ValueError, match=rf"other\.safetensors .*{message}"):
        load_model(tmp_path / "other.safetensors")


def test_cut_off_file_is_named(tmp_path):
    path = tmp_path / "cut.safetensors"
    save_model(create_model("vmamba", **TINY_BACKBONE), path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"cut\.safetensors is damaged"):
        load_model(path)
