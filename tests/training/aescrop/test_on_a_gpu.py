"""AesCrop's training at sizes that need a GPU."""

from functools import cache
from statistics import fmean

import pytest
import torch

from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.training import create_model
from fastcrop.training.aescrop.loss import crop_losses
from fastcrop.training.data.targets import Targets, pad_targets

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
SMALL = {"backbone": {"depths": (1, 1), "drop_path_rate": 0.0}, "prior": "none", "layers": 1, "dropout": 0.0}


def losses(batch, size, steps, **options):
    """AdamW in bf16 on one batch of noise, with 90 rated crops an image."""
    torch.manual_seed(0)
    model, images = create_model("aescrop", **options).to(GPU), torch.randn(batch, 3, size, size).to(GPU)
    crops = torch.rand(batch, 90, 5) * torch.tensor([0.3, 0.3, 0.3, 0.3, 3.4]) + torch.tensor(
        [0, 0, 0.7, 0.7, 1]
    )
    targets = Targets(*(tensor.to(GPU) for tensor in pad_targets(list(crops))))
    optimizer, history = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(GPU.type, torch.bfloat16):
            loss = crop_losses(model(images), targets)["loss"]
        loss.backward()
        optimizer.step()
        history.append(loss.detach())
    return torch.stack(history)


@pytest.mark.alone
@pytest.mark.filterwarnings("error:fastcrop.* is falling back")
def test_the_papers_batch_fits_in_12_gb_on_the_default_backend():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert losses(16, 512, steps=2).isfinite().all()
    assert torch.cuda.max_memory_reserved() < 11.5 * 2**30  # CUDA's context needs the rest


def test_the_loss_curve_is_that_of_vmambas_kernels(monkeypatch):
    if not vmamba_peer.runs_on(GPU):
        pytest.skip("needs VMamba's classification/models and its oflex extension on PYTHONPATH")
    core, names = (
        cache(vmamba_peer.core),
        ["x_proj_weight", "dt_projs_weight", "dt_projs_bias", "A_logs", "Ds"],
    )

    def their_ss2d(x, *parameters, backend):
        named = dict(zip(names, parameters, strict=True))
        return core(GPU, *named["dt_projs_weight"].shape[1:], named["A_logs"].shape[1])(x, **named)

    def curve():
        """Means of 50 steps: rounding alone changes which query a crop gets, and so a single step's loss."""
        return [fmean(part.tolist()) for part in losses(8, 128, steps=300, **SMALL).split(50)]

    ours = curve()
    monkeypatch.setattr("fastcrop.nn.fusion.ss2d", their_ss2d)
    monkeypatch.setattr("fastcrop.nn.fusion._leaves_planes", lambda *_: False)  # or `ss2d` is not called
    theirs = curve()
    assert core.cache_info().hits, "VMamba's kernels never ran"
    assert theirs[-1] < 0.9 * theirs[0]
    assert ours == pytest.approx(theirs, rel=0.05)
