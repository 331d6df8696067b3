"""Two real processes, joined by Gloo over the loopback interface."""

import os
import signal
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from fastcrop.training.evaluation.predictions import evaluate
from tests.training.runs import (
    SCHEDULE,
    Fit,
    LineConfig,
    contents,
    cropper,
    during_step,
    exit_codes,
    records,
    start,
)
from tests.training.samples import TINY_BACKBONE, make_gaic
from tests.training.trainer.graphs import graphed_on_the_cpu

DOUBLED = replace(SCHEDULE, batch_size=4)


def as_rank(rank, meeting_place, function, *arguments):
    os.environ.update(
        LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    )
    place = {"init_method": meeting_place.as_uri(), "rank": rank, "world_size": 2}
    dist.init_process_group = partial(dist.init_process_group, **place)
    function(rank, *arguments)


def in_two_processes(tmp_path, *call):
    return exit_codes(*((as_rank, rank, tmp_path / "meeting", *call) for rank in range(2)))


def train(rank, recipe, out, schedule=SCHEDULE):
    start(recipe, out, schedule).run()


def assert_same_run(folder, expected):
    for line, wanted in zip(records(folder), records(expected), strict=True):
        assert line == pytest.approx(wanted, rel=1e-4, abs=1e-7)
    for line, wanted in zip(records(folder, "validation"), records(expected, "validation"), strict=True):
        assert line["validation"] == pytest.approx(wanted["validation"], rel=1e-4)
    state, wanted = (load_file(path / "checkpoint.safetensors") for path in (folder, expected))
    for name in [key.removeprefix("step/") for key in wanted if key.startswith("step/")]:
        # Where a gradient is truly zero, as for a key's bias, Adam magnifies its rounding to a whole step.
        real = wanted[f"exp_avg_sq/{name}"] > 1e-16
        torch.testing.assert_close(state[f"model/{name}"][real], wanted[f"model/{name}"][real])


@pytest.mark.parametrize("accumulation", [1, 2])
def test_two_processes_equal_one_with_the_doubled_batch(tmp_path, accumulation):
    """Most steps leave a process without a target, and each epoch's last leaves one without an example."""
    schedule = replace(SCHEDULE, batch_size=2 // accumulation, accumulation=accumulation)
    assert in_two_processes(tmp_path, train, Fit(), tmp_path / "two", schedule) == [0, 0]
    start(Fit(), tmp_path / "one", DOUBLED).run()
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_aescrop_in_two_processes_equals_one_with_the_doubled_batch(tmp_path):
    backbone = TINY_BACKBONE | {"drop_path_rate": 0}
    recipe = cropper(make_gaic(tmp_path / "data", train=7, val=1), backbone=backbone, dropout=0)
    assert in_two_processes(tmp_path, train, recipe, tmp_path / "two", replace(SCHEDULE, epochs=2)) == [0, 0]
    start(recipe, tmp_path / "one", replace(DOUBLED, epochs=2)).run()
    assert_same_run(tmp_path / "two", tmp_path / "one")


def train_plain_and_replayed(rank, out, schedule):
    recipe = Fit(config=LineConfig(batch_norm=True, dropout=0.5))
    start(recipe, out / "plain", schedule).run()
    run = graphed_on_the_cpu(start(recipe, out / "replayed", schedule), pytest.MonkeyPatch())
    run.run()
    assert [part.graph is not None for part in run.step.graphs] == [True, True]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_two_processes_replay_their_steps(tmp_path, batch_size):
    """In each epoch's last step the second has no example, and at a batch of 1 the first still replays."""
    schedule = replace(SCHEDULE, batch_size=batch_size, epochs=6)
    assert in_two_processes(tmp_path, train_plain_and_replayed, tmp_path, schedule) == [0, 0]
    assert contents(tmp_path / "replayed") == contents(tmp_path / "plain")


def test_accumulation_equals_the_larger_batch(tmp_path):
    start(Fit(), tmp_path / "passes", replace(SCHEDULE, accumulation=2)).run()
    start(Fit(), tmp_path / "one", DOUBLED).run()
    assert_same_run(tmp_path / "passes", tmp_path / "one")


def terminate_the_second(rank, out):
    def terminate():
        for _ in range(2 * rank):  # from a job scheduler, and again from torchrun
            signal.raise_signal(signal.SIGTERM)

    sys.exit(during_step(start(Fit(), out), 3, terminate).run())


def test_signal_to_one_process_stops_both_and_one_alone_can_carry_on(tmp_path):
    assert in_two_processes(tmp_path, terminate_the_second, tmp_path / "two") == [signal.SIGTERM] * 2
    resumed = start(Fit(), tmp_path / "two", DOUBLED)
    assert resumed.position.step == 3
    resumed.run()
    start(Fit(), tmp_path / "one", DOUBLED).run()
    assert_same_run(tmp_path / "two", tmp_path / "one")


def spoil_the_second(rank, out):
    """Only its loss, and not its gradient. The second process has no folder, as on another machine."""
    recipe = Fit(config=LineConfig(batch_norm=True))
    start(recipe, out / str(rank)).run(2)
    run, losses = start(recipe, out / str(rank)), recipe.losses
    offset = {3: float("nan")} if rank else {}
    recipe.losses = lambda *args: {"loss": losses(*args)["loss"] + offset.get(run.position.step + 1, 0)}
    run.run()
    torch.save(run.model.state_dict(), out / f"{rank}.pth")


def test_processes_resume_skip_and_validate_as_one(tmp_path):
    assert in_two_processes(tmp_path, spoil_the_second, tmp_path) == [0, 0]
    assert [line["step"] for line in records(tmp_path / "0") if line["skipped"]] == [3]
    assert not (tmp_path / "1").exists()
    torch.testing.assert_close(*(torch.load(tmp_path / f"{rank}.pth") for rank in range(2)), rtol=0, atol=0)
    alone = start(Fit(config=LineConfig(batch_norm=True)), tmp_path / "0", DOUBLED)
    figures = evaluate(alone.recipe, alone.model, alone.validation)
    assert records(tmp_path / "0", "validation")[-1]["validation"] == pytest.approx(figures)


def refuse(rank, out):
    with pytest.raises(ValueError, match="holds a different run"):
        start(Fit(), out)
    with pytest.raises(ValueError, match=r"processes were given different runs \(schedule.seed"):
        start(Fit(), out, replace(SCHEDULE, seed=rank))


def test_every_process_hears_a_refusal(tmp_path):
    start(Fit(), tmp_path / "run").run(1)
    assert in_two_processes(tmp_path, refuse, tmp_path / "run") == [0, 0]
