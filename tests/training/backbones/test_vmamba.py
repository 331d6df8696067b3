import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
import torch

from fastcrop.training import create_model, load_pretrained, save_model
from tests.golden import fill
from tests.golden.files import TOLERANCE, read_golden
from tests.numerics import assert_all_close
from tests.training.samples import TINY_BACKBONE

# Counted on the authors' models.
PARAMETERS = {
    "vmamba_tiny_s1l8": 30_249_064,
    "vmamba_small_s1l20": 49_012_840,
    "vmamba_base_s1l20": 86_614_504,
    "vmamba_tiny_s2l5": 30_705_832,
    "vmamba_small_s2l15": 50_147_752,
    "vmamba_base_s2l15": 88_557_800,
    "vanilla_vmamba_tiny": 22_893_448,
    "vanilla_vmamba_small": 44_417_416,
    "vanilla_vmamba_base": 76_254_056,
}


def tiny(name="vmamba_tiny_s1l8", **overrides):
    return create_model(name, **TINY_BACKBONE | {"num_classes": 3} | overrides)


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["vmamba_tiny_s1l8", "vanilla_vmamba_tiny"])
def test_logits_match_vmamba(name, backend):
    expected, case = read_golden(name)
    with torch.device("meta"):
        model = create_model(name, backend=backend).eval()
    model.load_state_dict(fill.state_dict(case["shapes"]), assign=True)
    with torch.no_grad():
        assert_all_close({"output": model(fill.noise("input", case["input_shape"]))}, expected, TOLERANCE)


@pytest.mark.parametrize("name", PARAMETERS)
def test_variant_has_the_authors_size(name):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in create_model(name).parameters()) == PARAMETERS[name]


@pytest.mark.parametrize(
    ("name", "sizes"), [("vmamba_tiny_s1l8", [(6, 7), (3, 4)]), ("vanilla_vmamba_tiny", [(5, 6), (3, 3)])]
)
def test_feature_maps_of_an_odd_image_are_channels_last(name, sizes):
    model, images = tiny(name, num_classes=0), torch.randn(2, 3, 21, 26)
    maps = model.feature_maps(images)
    assert [tuple(x.shape) for x in maps] == [(2, *sizes[0], 4), (2, *sizes[1], 8)]
    assert all(x.is_contiguous() for x in maps)
    assert model(images).shape == (2, 8)


def test_stochastic_depth_drops_whole_images_and_keeps_the_mean():
    block = tiny(drop_path_rate=0.25, mlp_ratio=0).layers[-1].blocks[-1]
    x = torch.randn(1, 2, 2, 8).expand(400, -1, -1, -1)
    branch = block.eval()(x) - x
    trained = block.train()(x) - x
    kept = trained.flatten(1).any(1)
    assert 0.68 < kept.float().mean() < 0.82
    torch.testing.assert_close(trained[kept], branch[kept] / 0.75)


def as_released_early(state):
    names = {"patch_embed.0": "patch_embed.proj", "patch_embed.2": "patch_embed.norm", "classifier.": ""}
    names |= {"blocks.0.norm.": "blocks.0.ln_1.", ".op.": ".self_attention."}
    released = {}
    for key, tensor in state.items():
        for new, old in names.items():
            key = key.replace(new, old)
        released[key] = tensor[..., None, None] if key.endswith("weight") and tensor.dim() == 2 else tensor
    return released


def test_load_state_dict_takes_early_names_and_1x1_kernels():
    source, model, nested = (tiny("vanilla_vmamba_tiny") for _ in range(3))
    state = as_released_early(source.state_dict())
    assert state["layers.0.blocks.0.self_attention.in_proj.weight"].dim() == 4
    model.load_state_dict(state)
    torch.nn.Sequential(nested).load_state_dict({f"0.{key}": tensor for key, tensor in state.items()})
    assert_same_weights(model, source)
    assert_same_weights(nested, source)
    assert "head.weight" in state  # the caller's dict is left alone


def test_released_checkpoint_loads_without_yacs(tmp_path, monkeypatch):
    source, averaged, model = tiny(), tiny(), tiny()
    module = ModuleType("yacs.config")
    module.CfgNode = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    config = module.CfgNode(MODEL=module.CfgNode(DEPTHS=[1, 1]))
    config.__dict__.update(__immutable__=True, __deprecated_keys__=set())
    checkpoint = {
        "model": as_released_early(source.state_dict()),
        "model_ema": averaged.state_dict(),
        "optimizer": torch.optim.AdamW(source.parameters()).state_dict(),
        "config": config,
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "yacs", ModuleType("yacs"))
        patch.setitem(sys.modules, "yacs.config", module)
        torch.save(checkpoint, tmp_path / "released.pth")
    load_pretrained(model, tmp_path / "released.pth")
    assert_same_weights(model, source)
    load_pretrained(model, tmp_path / "released.pth", key="model_ema")
    assert_same_weights(model, averaged)


def test_backbone_of_an_openmmlab_checkpoint_loads(tmp_path, monkeypatch):
    name = "mmengine.logging.history_buffer"
    history = type("HistoryBuffer", (), {"__module__": name})()
    vars(history).update(_log_history=np.arange(3.0), best=np.float64(0.5), rebuilt_by_getattr="".join)
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    monkeypatch.setitem(sys.modules, "mmengine", ModuleType("mmengine"))
    sys.modules[name].HistoryBuffer = type(history)
    source, model = tiny(num_classes=0), tiny(num_classes=0)
    source.load_state_dict(fill.state_dict({key: t.shape for key, t in source.state_dict().items()}))
    state = {key.replace("classifier.norm", "outnorm1"): t for key, t in source.state_dict().items()}
    state = {f"backbone.{key}": t for key, t in (state | {"outnorm0.bias": torch.ones(4)}).items()}
    contents = {"meta": {}, "state_dict": state | {"neck.weight": torch.ones(1)}, "message_hub": history}
    torch.save(contents, tmp_path / "mmdet.pth")
    load_pretrained(model, tmp_path / "mmdet.pth")
    assert_same_weights(model, source)


@pytest.mark.parametrize("contents", [{0: torch.ones(1)}, {"model": {0: torch.ones(1)}}, [torch.ones(1)]])
def test_file_of_other_tensors_is_named(tmp_path, contents):
    torch.save(contents, tmp_path / "odd.pth")
    with pytest.raises(ValueError, match=r"odd\.pth holds no state dict"):
        load_pretrained(tiny(), tmp_path / "odd.pth")


def test_checkpoint_with_other_objects_is_not_unpickled(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    torch.save({"model": tiny().state_dict(), "extra": MakesAFile()}, tmp_path / "odd.pth")
    with pytest.raises(ValueError, match=r"odd\.pth .* not safe"):
        load_pretrained(tiny(), tmp_path / "odd.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("keep", [0, 10, 3000])
def test_cut_off_checkpoint_is_named(tmp_path, keep):
    path = tmp_path / "cut.pth"
    torch.save(tiny().state_dict(), path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"cut\.pth is damaged"):
        load_pretrained(tiny(), path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"ssm_ratio": 2}, r"x_proj_weight is \(4, 3, 8\) in the file and \(4, 3, 4\) in the model"),
        ({"depths": (1, 2)}, "the model has no layers.1.blocks.1"),
        ({"num_classes": 0}, "the file lacks classifier.head"),
    ],
)
def test_another_variant_is_refused_and_changes_nothing(tmp_path, other, message):
    torch.save({"model": tiny(**other).state_dict()}, tmp_path / "other.pth")
    model = tiny()
    before = model.patch_embed[0].weight.clone()
    with pytest.raises(ValueError, match=message):
        load_pretrained(model, tmp_path / "other.pth")
    assert torch.equal(model.patch_embed[0].weight, before)


def test_head_can_be_left_out(tmp_path):
    source, model = tiny(), tiny(num_classes=9)
    save_model(source, tmp_path / "source.safetensors")
    load_pretrained(model, tmp_path / "source.safetensors", head=False)
    source.classifier.head = model.classifier.head
    assert_same_weights(model, source)


def test_models_need_no_training_libraries():
    script = (
        "import sys; sys.modules.update(scipy=None, cv2=None); from fastcrop.training import create_model;"
        "create_model('vmamba_tiny_s1l8', width=4);"
        "from fastcrop.training.runtime.extras import import_extra;"
        "import_extra('cv2')"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "this needs the train extra: pip install '.[train]'" in errors
