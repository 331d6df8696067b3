import copy
import pickle
import random
from functools import partial

import pytest
import torch
from torch import nn

import fastcrop
from fastcrop.dropin.vmamba import cross_scan_fn
from tests.dropin.helpers import operators, results
from tests.dropin.layers import SS2D, LinearProjections, LowRank, Ungated
from tests.numerics import TOLERANCE, assert_all_close, relative_error


@pytest.fixture(params=[SS2D, Ungated, LowRank, LinearProjections])
def pair(request):
    """A layer, its patched copy, and an input that suits either layout."""
    original = request.param().eval()
    patched = copy.deepcopy(original)
    assert fastcrop.patch(patched).fused == [""]
    return original, patched, torch.randn(2, 6, 11, 6)


def test_results_are_unchanged_and_come_from_the_fused_core(pair, monkeypatch):
    monkeypatch.setenv("FASTCROP_BACKEND", "cpu")  # or so small a norm would be left to PyTorch
    original, patched, x = pair
    assert_all_close(results(patched, x), results(original, x), TOLERANCE[torch.float32])
    fused = {"ss2d", "norm", *["depthwise_conv"] * (type(original) is not LowRank)}
    assert operators(patched, x) == {f"fastcrop::{name}" for name in fused}
    assert patched(x).is_contiguous() or not original(x).is_contiguous()
    assert isinstance(patched, type(original))


def test_a_norm_of_the_projects_own_kind_is_still_called():
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + 1

    layer, x = SS2D().eval(), torch.randn(1, 3, 4, 6)
    layer.out_norm = Shifted(8)
    expected = results(layer, x)
    assert fastcrop.patch(layer).fused
    assert_all_close(results(layer, x), expected, TOLERANCE[torch.float32])


def test_nothing_else_is_disturbed(request):
    model = nn.Sequential(LowRank(), Ungated().requires_grad_(False).eval())
    model(torch.randn(2, 6, 3, 4)).square().sum().backward()
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"

    def snapshot():
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        tensors = [*model.state_dict().values(), *grads, torch.get_rng_state()]
        flags = [m.training for m in model.modules()], [(id(p), p.requires_grad) for p in model.parameters()]
        precision = matmul.fp32_precision
        return list(model.state_dict()), [t.tolist() for t in tensors], flags, random.getstate(), precision

    before = snapshot()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert fastcrop.patch(model).fused == ["0", "1"]
    assert snapshot() == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_fused_and_has_its_own_weights(pair, duplicate):
    original, patched, x = pair
    twin = duplicate(patched)
    nn.init.zeros_(patched.Ds)
    assert relative_error(twin(x), original(x)) < TOLERANCE[torch.float32]
    assert operators(twin, x) == operators(patched, x)


def test_a_replica_uses_its_own_weights(pair):
    original, patched, x = pair
    replica = patched._replicate_for_data_parallel()
    for name, parameter in original.named_parameters(recurse=False):
        setattr(replica, name, parameter.data.mul_(0.5))  # as DataParallel does: not as a Parameter
    assert relative_error(replica(x), original(x)) < TOLERANCE[torch.float32]


@pytest.mark.gpu
def test_data_parallel(pair):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    original, patched, x = pair
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output = nn.DataParallel(patched.cuda())(x.cuda())
    assert relative_error(output, original(x)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits(pair, dtype, autocast):
    original, patched, x = pair
    with torch.autocast("cpu", dtype, enabled=autocast):
        output = patched(x) if autocast else patched.to(dtype)(x.to(dtype))
    output.sum().backward()
    assert output.dtype == dtype
    assert relative_error(output, original(x)) < TOLERANCE[dtype]
    assert all(parameter.grad.isfinite().all() for parameter in patched.parameters())


@pytest.mark.parametrize("autocast", [False, True])
def test_a_sum_past_the_range_of_fp16(autocast):
    layer, x = SS2D().eval(), 30 * torch.randn(1, 5, 7, 6)
    nn.init.constant_(layer.Ds, 30_000)
    expected = layer(x)
    assert fastcrop.patch(layer.float() if autocast else layer.half()).fused
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        assert relative_error(layer(x.half()), expected) < TOLERANCE[torch.float16]


def test_compile():
    layer, x = Ungated().eval(), torch.randn(2, 6, 3, 5)
    expected = results(layer, x)
    assert fastcrop.patch(layer).fused
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_all_close(results(layer, x), expected, TOLERANCE[torch.float32])


def test_a_call_with_more_arguments_takes_the_original_forward():
    for layer in SS2D().eval(), Ungated().eval():
        assert fastcrop.patch(layer).fused
        x = torch.randn(1, 6, 4, 6)
        assert relative_error(layer(x, scale=2.0), 2 * layer(x)) < TOLERANCE[torch.float32]


class SquareOnly(SS2D):
    def split(self, x):
        return cross_scan_fn(x.reshape(*x.shape[:2], x.shape[3], x.shape[2]))


class Windowed(SS2D):
    def core(self, x):
        return torch.cat([SS2D.core(self, part) for part in x.split(14, dim=2)], dim=2)


class NoBias(SS2D):
    def scan(self, u, delta, A, B, C, D, bias):
        return super().scan(u, delta, A, B, C, D, 0 * bias)


class SharedDecay(SS2D):
    def scan(self, u, delta, A, *rest):
        return super().scan(u, delta, A.chunk(4)[0].repeat(4, 1), *rest)


class FrozenDecay(SS2D):
    def scan(self, u, delta, A, *rest):
        return super().scan(u, delta, A.detach(), *rest)


class OnlyInTraining(SS2D):
    def core(self, x):
        return super().core(x) + self.training * x


class OnlyInEvaluation(SS2D):
    def core(self, x):
        return super().core(x) + (not self.training) * x


class RarelyFlipped(SS2D):
    def core(self, x):
        return super().core(x.flip(2) if random.random() < 1e-9 else x)


class KeepsFeatures(SS2D):
    def core(self, x):
        self.features = super().core(x)
        return self.features


class Ramped(SS2D):
    def __init__(self):
        super().__init__()
        self.register_buffer("ramp", torch.zeros(()))

    def core(self, x):
        return super().core(x) + self.ramp * x


class Conditioned(SS2D):
    def forward(self, x, condition):
        return super().forward(x + condition)


class OneDirection(SS2D):
    def __init__(self):
        super().__init__()
        self.x_proj_weight = nn.Parameter(self.x_proj_weight[:1])


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (SquareOnly, "its output differs"),
        (Windowed, "its output differs"),
        (NoBias, "its output differs"),
        (SharedDecay, "its output differs"),
        (FrozenDecay, "the gradient of A_logs differs"),
        (OnlyInTraining, "in training mode"),
        (OnlyInEvaluation, "in evaluation mode"),
        (RarelyFlipped, "draws random numbers"),
        (KeepsFeatures, "sets features"),
        (Ramped, "would not use its ramp"),
        (Conditioned, "needs more than the map: condition"),
        (OneDirection, "number of scan directions is 1, not 4"),
        (lambda: SS2D().to("meta"), "meta device"),
        (lambda: type("SS2D", (nn.Module,), {})(), "has no x_proj_weight"),
    ],
)
def test_an_altered_layer_is_left_alone(kind, reason):
    layer = kind()
    before = type(layer), set(vars(layer)), random.getstate()
    report = fastcrop.patch(nn.ModuleDict({"plain": SS2D(), "altered": layer}))
    assert report.fused == ["plain"]
    assert reason in report.declined["altered"]
    assert (type(layer), set(vars(layer)), random.getstate()) == before


@pytest.mark.parametrize(
    ("error", "installed", "advised"),
    [
        (NameError("name 'selective_scan_cuda' is not defined"), False, True),
        (NameError("name 'selective_scan_cuda' is not defined"), True, False),
        (ValueError("the map must be 14 x 14"), False, False),
    ],
)
def test_install_is_advised_only_where_it_may_help(error, installed, advised, project):
    class Failing(SS2D):
        def core(self, x):
            if x.shape[1] == 8:
                raise error

    if installed:
        fastcrop.dropin.install()
    reason = fastcrop.patch(Failing()).declined[""]
    assert str(error) in reason
    assert ("install()" in reason) == advised


def test_the_report():
    model = nn.Sequential(SS2D(), fastcrop.nn.SS2D(6), Ramped())
    assert str(fastcrop.patch(model)).splitlines() == [
        "fastcrop.patch fused 1 of 3 SS2D layers",
        "  0: fused",
        "  1: already fused",
        "  2: declined: the fused form would not use its ramp",
    ]
    assert fastcrop.patch(model).already_fused == ["0", "1"]
    assert "no SS2D layers" in str(fastcrop.patch(nn.Linear(2, 2)))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        fastcrop.patch({})
