import math
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastcrop.training.evaluation.predictions import evaluate
from fastcrop.training.runtime import devices
from fastcrop.training.trainer import loop as trainer
from fastcrop.training.trainer.checkpoint import Position
from tests.training.runs import (
    SCHEDULE,
    Classify,
    Fit,
    LineConfig,
    contents,
    cropper,
    during_step,
    records,
    start,
)
from tests.training.samples import make_gaic


@pytest.fixture(scope="module")
def cropping(tmp_path_factory):
    """Makes AesCrop's recipe; and the files of an uninterrupted run."""
    root = make_gaic(tmp_path_factory.mktemp("cropping"), train=5, val=1)
    start(cropper(root), root / "run").run()
    return lambda: cropper(root), contents(root / "run")


@pytest.fixture(scope="module")
def fitting(tmp_path_factory):
    """The same for a cheaper task."""
    out, config = tmp_path_factory.mktemp("fitting"), LineConfig(batch_norm=True, dropout=0.5)
    start(Fit(config=config), out).run()
    return lambda: Fit(config=config), contents(out)


@pytest.fixture
def late_reading(monkeypatch):
    """Figures come back as they do from a GPU."""
    monkeypatch.setitem(trainer.READ_EVERY_STEPS, "cpu", 16)


def test_stopping_and_resuming_gives_the_very_same_files(cropping, tmp_path):
    recipe, expected = cropping
    for limit in (1, 3, 5, 2, None, None):
        start(recipe(), tmp_path).run(limit)
    assert contents(tmp_path) == expected


def test_cache_and_prefetching_change_nothing(cropping, tmp_path):
    recipe, expected = cropping
    start(recipe(), tmp_path, cache=False, prefetch=True).run()
    assert contents(tmp_path) == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_finishes_the_step_and_saves(fitting, tmp_path, number, late_reading):
    (recipe, expected), handler = fitting, signal.getsignal(number)
    assert during_step(start(recipe(), tmp_path), 5, lambda: signal.raise_signal(number)).run() == number
    assert signal.getsignal(number) == handler
    resumed = start(recipe(), tmp_path)
    assert resumed.position.step == 5
    resumed.run()
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(("crash", "seconds", "saved"), [(3, 1e9, 0), (6, 1e9, 3), (6, 0, 5)])
def test_crash_loses_only_the_steps_since_the_checkpoint(
    fitting, tmp_path, monkeypatch, crash, seconds, saved
):
    recipe, expected = fitting
    monkeypatch.setattr(trainer, "SAVE_EVERY_SECONDS", seconds)
    with pytest.raises(ZeroDivisionError):
        during_step(start(recipe(), tmp_path), crash, lambda: 1 / 0).run()
    resumed = start(recipe(), tmp_path)
    assert resumed.position.step == saved
    resumed.run()
    assert contents(tmp_path) == expected
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("train/loss")] == [
        (line["step"], line["loss"]) for line in records(tmp_path)
    ]


def test_metrics_cut_in_mid_line_stay_json(tmp_path):
    start(Fit(), tmp_path).run(2)
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-9])
    start(Fit(), tmp_path).run(4)
    assert [line["step"] for line in records(tmp_path)] == [1, 3, 4]


def test_second_run_in_a_folder_is_refused_and_harms_nothing(fitting, tmp_path):
    recipe, expected = fitting
    early = start(recipe(), tmp_path)

    def intrude():
        with torch.random.fork_rng([]), pytest.raises(ValueError, match="in use by a run"):
            start(recipe(), tmp_path).run()

    during_step(start(recipe(), tmp_path), 5, intrude).run()
    with pytest.raises(ValueError, match="another run has written"):
        early.run()
    assert contents(tmp_path) == expected


def test_tensorboard_has_curves_and_sample_crops(cropping):
    board = EventAccumulator(str(cropping[0]().root / "run/tensorboard")).Reload()
    assert {"train/giou", "validation/acc_mean", "speed/waiting_share"} <= set(board.Tags()["scalars"])
    assert [(image.step, image.height) for image in board.Images("validation/samples")] == [
        (3, 24),
        (6, 24),
        (9, 24),
    ]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda model, loss: loss * math.nan,
        lambda model, loss: loss + (0 * next(model.parameters())).sqrt().sum(),
    ],
    ids=["loss", "gradient"],
)
def test_step_that_is_not_finite_changes_nothing(tmp_path, spoil, fused):
    recipe = Classify(lambda call, model, loss: spoil(model, loss) if call == 2 else loss)
    run = start(recipe, tmp_path, replace(SCHEDULE, average_decay=0.9), fused_optimizer=fused)
    run.run(1)
    before = load_file(tmp_path / "checkpoint.safetensors")
    run.run(2)
    torch.testing.assert_close(load_file(tmp_path / "checkpoint.safetensors"), before, rtol=0, atol=0)
    run.run(3)
    assert [record["skipped"] for record in records(tmp_path)] == [False, True, False]
    assert records(tmp_path)[1]["gradient_norm"] is None
    assert start(Classify(), tmp_path, run.schedule).position.skipped == 1


@pytest.mark.parametrize("head", ["box_head.4", "score_head"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_prediction_is_skipped_counted_and_named(cropping, tmp_path, capsys, late_reading, head, value):
    run = start(cropping[0](), tmp_path)
    spoil = run.model.get_submodule(head).register_forward_hook
    spoil(lambda module, inputs, output: output * value if run.position.step == 1 else output)
    run.run(3)
    names = ", ".join(repr(run.data.names[index]) for index in SCHEDULE.batch(1, 5))
    assert f"step 2 is not finite ({names})" in capsys.readouterr().out
    assert [line["skipped"] for line in records(tmp_path)] == [False, True, False]
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())


def test_run_that_keeps_failing_stops_and_names_the_batch(tmp_path, late_reading):
    recipe = Classify(lambda call, model, loss: loss * math.nan)
    with pytest.raises(ValueError, match=r"20 bad steps in a row.*step 20 .*image \d"):
        start(recipe, tmp_path, replace(SCHEDULE, epochs=9)).run()


def test_run_that_diverges_near_its_end_fails_and_keeps_the_earlier_best(tmp_path):
    def diverging():
        return Classify(
            lambda call, model, loss: loss * (math.nan if call > 4 else 1), scores=[1.0, 2.0, 3.0]
        )

    for _ in range(2):  # repeating the command does not turn it into a success
        with pytest.raises(ValueError, match=r"diverged: .*last 5 steps.*holds epoch 1"):
            start(diverging(), tmp_path / "diverged").run()
    start(Classify(), tmp_path / "sound").run(3)
    assert (
        contents(tmp_path / "diverged")["best.safetensors"]
        == contents(tmp_path / "sound")["last.safetensors"]
    )


def test_weights_whose_answers_are_not_finite_are_never_best(cropping, tmp_path):
    schedule = replace(SCHEDULE, epochs=1, batch_size=5, learning_rate=1e18, backbone_learning_rate=1e18)
    with pytest.raises(ValueError, match=r"diverged: the answer for 'val0.jpg'.*No epoch was usable"):
        start(cropping[0](), tmp_path, schedule).run()
    assert not (tmp_path / "best.safetensors").exists()


def test_best_weights_are_those_of_the_best_epoch(tmp_path):
    start(Classify(scores=[1.0, 3.0]), tmp_path).run(6)
    second_epoch = (tmp_path / "last.safetensors").read_bytes()
    start(Classify(scores=[2.0]), tmp_path).run()
    assert contents(tmp_path)["best.safetensors"] == second_epoch != contents(tmp_path)["last.safetensors"]


@pytest.mark.parametrize(("lower", "best"), [(False, 4), (True, 5)])
def test_best_epoch_is_among_the_validated_and_never_nan(tmp_path, lower, best):
    recipe = Classify(scores=[math.nan, 0.2, 0.1])
    recipe.lower_is_better = lower
    run = start(recipe, tmp_path, replace(SCHEDULE, epochs=5, batch_size=5, validate_every=2))
    run.run()
    validated = {line["epoch"]: line["validation"]["score"] for line in records(tmp_path, "validation")}
    assert (validated, run.position.best_epoch) == ({2: None, 4: 0.2, 5: 0.1}, best)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_steps_are_those_of_a_plain_loop_with_a_moving_average(tmp_path, name, kind, fused):
    options = {"max_gradient_norm": 0, "weight_decay": 0.5, "backbone_learning_rate": 0.1, "warmup_steps": 0}
    schedule = replace(SCHEDULE, optimizer=name, decay="cosine", average_decay=0.3, **options)
    run = start(Fit(), tmp_path, schedule, fused_optimizer=fused)
    torch.manual_seed(schedule.seed)
    model = Fit().build_model()
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.5)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    for step in range(9):
        batch = run.data.batch(indices := schedule.batch(step, 5))
        totals = {"examples": len(indices), "targets": batch["labelled"].sum().clamp(min=1)}
        optimizer.zero_grad()
        Fit().losses(model, batch | totals | {"random": schedule.random(step, len(indices), 1)})[
            "loss"
        ].backward()
        optimizer.step()
        rates.step()
        decay = min(0.3, (step + 1) / (step + 10))
        average = {key: decay * average[key] + (1 - decay) * now for key, now in model.state_dict().items()}
    run.run()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())
    torch.testing.assert_close(load_file(tmp_path / "last.safetensors"), average)
    model.load_state_dict(load_file(tmp_path / "best.safetensors"))
    assert evaluate(Fit(), model, run.validation) == pytest.approx(run.position.best)


def test_plateaus_are_pytorchs():
    optimizer, position = torch.optim.SGD([torch.zeros(1)], lr=1), Position()
    rates = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    for error in (5, 4, 3.9999, 3.9998, 4, 3, 3.5, 2, 2, 2, 2, 2, 1):
        rates.step(error)
        position.watch_for_plateau(-error, patience=1)
        assert 0.1**position.plateaus == pytest.approx(optimizer.param_groups[0]["lr"])
    assert position.plateaus == 3


def test_plateau_cuts_the_rate_across_restarts(tmp_path):
    schedule = replace(SCHEDULE, epochs=6, batch_size=5, warmup_steps=0, decay="plateau", patience=1)
    for step in range(1, 7):
        start(Classify(), tmp_path, schedule).run(step)
    assert [line["learning_rate"] for line in records(tmp_path)] == pytest.approx(
        [1e-2] * 3 + [1e-3] * 2 + [1e-4]
    )


def test_backbone_has_its_own_rate_and_scan_constants_no_decay(cropping, tmp_path):
    run = start(cropping[0](), tmp_path)
    run.run(3)
    groups = run.learner.optimizer.param_groups
    settings = {p: pytest.approx((float(g["lr"]), g["weight_decay"])) for g in groups for p in g["params"]}
    scan = run.model.backbone.layers[0].blocks[0].op
    assert settings[run.model.decoder.queries] == (1e-2, 1e-4)
    assert settings[scan.x_proj_weight] == (1e-3, 1e-4)
    assert settings[scan.A_logs] == (1e-3, 0) == settings[scan.Ds]


def test_schedule_shuffles_each_epoch_warms_up_and_decays():
    first, second = (torch.cat([SCHEDULE.batch(e * 5 + s, 9) for s in range(5)]).tolist() for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(9))
    assert first != second
    factors = [SCHEDULE.rate_factor(step, 50) for step in (0, 1, 2, 39, 40)]
    assert factors == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.1])


@pytest.mark.parametrize(
    ("gpus", "native", "device", "dtype"),
    [
        (0, False, "cpu", torch.float32),
        (2, True, "cuda:0", torch.bfloat16),
        (1, False, "cuda:0", torch.float32),
    ],
)
def test_gpu_and_bfloat16_are_chosen_when_present(monkeypatch, gpus, native, device, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert devices.choose_device() == torch.device(device)
    assert devices.compute_dtype(devices.choose_device()) == dtype


def test_each_process_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.choose_device() == devices.choose_device("cuda") == torch.device("cuda:1")
