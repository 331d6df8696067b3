"""A step can be compiled and captured: nothing in it involves the host."""

import math
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fastcrop.cli.train import RECIPES
from fastcrop.training import create_model, save_model
from fastcrop.training.evaluation.predictions import evaluate
from fastcrop.training.runtime import devices
from fastcrop.training.trainer import loop as trainer
from fastcrop.training.trainer import step
from fastcrop.training.trainer.batches import Batches
from fastcrop.training.trainer.options import configure
from tests.training.aescrop_samples import make_coco, make_kupcp
from tests.training.runs import SCHEDULE, Fit, LineConfig, contents, cropper, during_step, records, start
from tests.training.samples import TINY_AESCROP, TINY_BACKBONE, make_gaic
from tests.training.sampnet_samples import TINY_SAMPNET, make_cadb
from tests.training.teacher_samples import (
    TEACHER,
    TINY_ANCHORED,
    TINY_RANKER,
    make_gaic_and_teacher,
    use_colour_encoders,
    use_red_detector,
)
from tests.training.trainer.graphs import Recording, graphed_on_the_cpu

AVERAGED = replace(SCHEDULE, average_decay=0.9)
BACKBONE = TINY_BACKBONE | {"depths": (1,)}  # tracing takes time in proportion
DETECTOR = TINY_AESCROP | {"backbone": BACKBONE, "layers": 1, "prior": "none"}
CLASSIFIER = "classifier.safetensors"


def make_crops(root):
    make_gaic(root, train=5, val=1)
    save_model(create_model("vmamba", **BACKBONE, num_classes=9), root / CLASSIFIER)


def make_detections(root):
    """Only one photograph has an object."""
    boxes = [[{"category_id": 1, "bbox": [5, 5, 30, 20]}], [], [], [], []]
    for split in ("train", "val"):
        make_coco(root / f"{split}2017", root / f"instances_{split}2017.json", boxes)


TASKS = {
    "aescrop": (make_crops, DETECTOR | {"prior": "mcab", "flips": True, "classifier_weights": CLASSIFIER}),
    "composition": (make_kupcp, {"image_size": 24, "backbone": BACKBONE}),
    "detection": (make_detections, DETECTOR),
    "sampnet": (make_cadb, TINY_SAMPNET | {"backbone": "resnet18", "from_scratch": True}),
    "teacher": (make_gaic_and_teacher, {}),
    "ranker": (make_gaic_and_teacher, TINY_RANKER | {"teacher_weights": TEACHER}),
    "distilled": (
        make_gaic_and_teacher,
        TINY_ANCHORED | {"teacher_weights": TEACHER, "face_detector": TEACHER},
    ),
}


def start_registered(name, root, monkeypatch, *device, **speedups):
    use_colour_encoders(monkeypatch)
    use_red_detector(monkeypatch)
    (make, flags), kind = TASKS[name], RECIPES[name]
    make(root)
    flags = {flag: root / value if value in (CLASSIFIER, TEACHER) else value for flag, value in flags.items()}
    recipe, schedule = configure(kind, root, next(iter(kind.presets.values())), None, flags)
    return start(recipe, root / "run", replace(AVERAGED, optimizer=schedule.optimizer), *device, **speedups)


class NoHostMethods(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "numpy", "cpu", "__array__")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", RECIPES)
def test_step_has_no_graph_break_and_no_host_read(name, tmp_path, monkeypatch):
    for module in (devices, trainer):  # as on a GPU
        monkeypatch.setattr(module, "compute_dtype", lambda device: torch.bfloat16)
    run = start_registered(name, tmp_path, monkeypatch)
    first, second = Batches(run.data, AVERAGED, run.recipe.draws, run.device, run.speedups).of(range(2))
    assert run.step.update(first.passes)["loss"].isfinite()
    # Several processes would decay a weight that one leaves alone, and detection's batch has no object.
    assert [name for name, p in run.model.named_parameters() if p.requires_grad and p.grad is None] == []
    with NoHostMethods(), Recording():
        figures = run.step.update(second.passes)
    assert figures["loss"].isfinite()

    graphs = []
    torch.compiler.reset()
    losses = torch.compile(
        run.step.objective.losses, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for work in (first, second):
        losses(work.passes[0])
    assert len(graphs) == 1
    assert math.isfinite(evaluate(run.recipe, run.model, run.validation)[run.recipe.monitor])


@pytest.mark.parametrize(
    "read", [float, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x.new_tensor([1])]
)
def test_those_checks_see_the_host(read):
    x = torch.ones(1)
    with pytest.raises(AssertionError), NoHostMethods(), Recording():
        read(x)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_replayed_steps_give_the_very_same_files(tmp_path, monkeypatch, accumulation):
    """Rates, dropout and the average change at every step, and each epoch ends with a short batch."""
    schedule = replace(AVERAGED, batch_size=2 // accumulation, accumulation=accumulation, decay="cosine")
    recipe = Fit(config=LineConfig(batch_norm=True, dropout=0.5))
    start(recipe, tmp_path / "plain", schedule).run()
    run = graphed_on_the_cpu(start(recipe, tmp_path / "graphed", schedule), monkeypatch)
    run.run()
    assert run.step.graphs[0].graph is not None
    assert contents(tmp_path / "graphed") == contents(tmp_path / "plain")


@pytest.mark.parametrize(("memory", "waits"), [(50, False), (0, True)])
def test_large_step_or_one_that_waits_is_not_captured(tmp_path, monkeypatch, capsys, memory, waits):
    run = graphed_on_the_cpu(start(Fit(), tmp_path), monkeypatch, memory)
    during_step(run, 4, partial(warnings.warn, "a wait") if waits else int).run()
    assert run.step.graphs[0].graph is None
    assert "No CUDA graph" in capsys.readouterr().out


def test_other_warnings_are_shown_and_do_not_prevent_capture(tmp_path, monkeypatch):
    run = graphed_on_the_cpu(start(Fit(), tmp_path), monkeypatch)
    run.model.register_forward_hook(
        lambda model, *_: warnings.warn("usual", stacklevel=1) if model.training else None
    )
    with pytest.warns(UserWarning, match="usual"):
        run.run(1)
    with warnings.catch_warnings(action="ignore"):
        run.run()
    assert run.step.graphs[0].graph is not None


def test_compiling_is_timed_happens_once_and_changes_nothing(tmp_path, monkeypatch, capsys):
    graphs, recipe = [], Fit(config=LineConfig(batch_norm=True, dropout=0.5))
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    start(recipe, tmp_path / "plain").run()
    assert not graphs
    start(recipe, tmp_path / "compiled", compile=True).run()
    assert (len(graphs), capsys.readouterr().out.count("Compiled in")) == (1, 1)
    assert contents(tmp_path / "compiled") == contents(tmp_path / "plain")


def test_compiler_that_fails_stops_only_a_run_that_asked_for_it(tmp_path, monkeypatch, capsys):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda *_: 1 / 0))
    with pytest.raises(ValueError, match=r"cannot be compiled: .*division by zero"):
        start(Fit(), tmp_path, compile=True).run()
    monkeypatch.setitem(step.STEPS_WORTH_COMPILING, "cpu", 1)
    assert start(Fit(), tmp_path).run() is None
    assert capsys.readouterr().out.count("cannot be compiled") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("compile", [False, True])
def test_every_recipe_is_captured_on_a_gpu(name, compile, tmp_path, monkeypatch):
    torch.compiler.reset()
    run = start_registered(name, tmp_path, monkeypatch, "cuda", compile=compile)
    run.run()
    assert run.step.graphs[0].graph is not None
    assert run.position.skipped == 0


@pytest.mark.gpu
def test_gpu_speedups_and_resuming_change_no_loss(tmp_path):
    recipe = cropper(make_gaic(tmp_path, train=5, val=1))
    schedule = replace(AVERAGED, epochs=5, learning_rate=1e-3)
    off = dict.fromkeys(["prefetch", "fused_optimizer", "cuda_graph"], False)
    start(recipe, tmp_path / "plain", schedule, "cuda", bf16=False, **off).run()
    for limit in (7, None):
        start(recipe, tmp_path / "fast", schedule, "cuda", bf16=False).run(limit)
    fast, plain = ([line["loss"] for line in records(tmp_path / name)] for name in ("fast", "plain"))
    assert fast == pytest.approx(plain, rel=1e-2)


@pytest.mark.gpu
def test_replayed_step_skips_a_bad_batch_without_waiting_for_the_gpu(tmp_path):
    schedule = replace(AVERAGED, epochs=9, batch_size=5)
    run = start(Fit(config=LineConfig(batch_norm=True)), tmp_path, schedule, "cuda")
    list(run.steps(5))
    before = {name: tensor.clone() for name, tensor in run.learner.state().items()}
    run.data.labels["images"].fill_(torch.nan)
    torch.cuda.set_sync_debug_mode("error")
    try:
        list(run.steps(9))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(run.learner.state(), before, rtol=0, atol=0)
