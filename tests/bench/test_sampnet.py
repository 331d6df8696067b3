import pytest
import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.epoch import trainer_epoch
from fastcrop.bench.peers import sampnet as sampnet_peer
from fastcrop.bench.suites import sampnet
from fastcrop.training import Scorer, create_model
from fastcrop.training.sampnet.network import SAMPNetConfig
from fastcrop.training.sampnet.presets import PRESETS
from fastcrop.training.sampnet.recipe import ScoreRecipe
from fastcrop.training.speedups import Speedups
from tests.golden import fill
from tests.training.sampnet_samples import TINY_SAMPNET

SETTINGS = Settings(torch.device("cpu"), torch.float32, quick=True)


def test_each_timed_epoch_trains_on_every_photograph(tmp_path, monkeypatch):
    monkeypatch.setattr(sampnet, "_SIZE", (60, 48))
    seen, losses = [], ScoreRecipe.losses

    def watched(recipe, model, batch):
        seen.extend(batch["pixels"])
        return losses(recipe, model, batch)

    monkeypatch.setattr(ScoreRecipe, "losses", watched)
    sampnet._write_dataset(tmp_path / "data", 18)
    recipe = ScoreRecipe(tmp_path / "data", SAMPNetConfig(**TINY_SAMPNET), from_scratch=True)
    with trainer_epoch(recipe, PRESETS["paper"].schedule, SETTINGS.device, Speedups(), []) as epoch:
        for epochs in 1, 2:
            epoch()
            assert (len(seen), len(torch.stack(seen).unique(dim=0))) == (18 * epochs, 18)


@pytest.mark.skipif(not sampnet_peer.is_installed(), reason="needs the authors' SAMPNet folder on PYTHONPATH")
@pytest.mark.parametrize("tuned", [False, True])
def test_the_authors_code_gives_the_same_scores_from_the_same_files(tmp_path, tuned):
    names, weights = sampnet._write_dataset(tmp_path, 2), tmp_path / "samp_net.pth"
    state = create_model("sampnet").state_dict()
    torch.save(fill.state_dict({name: tensor.shape for name, tensor in state.items()}), weights)
    ours = [result.score for _, result in Scorer(weights).map(tmp_path / "images")]
    assert sampnet_peer.score(tmp_path, names, weights, SETTINGS, tuned=tuned) == pytest.approx(
        ours, abs=1e-4
    )
    assert 1.01 < ours[0] < 4.99
