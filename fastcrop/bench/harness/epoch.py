"""An epoch of any recipe, from files to optimiser step: beside its baselines, and without each measure."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.job import Job, Runner
from fastcrop.bench.harness.swapping import environment, swapped
from fastcrop.bench.harness.timing import Work
from fastcrop.training.heap import keep_freed_memory
from fastcrop.training.recipe import Recipe
from fastcrop.training.runtime.devices import compute_dtype
from fastcrop.training.schedule import Schedule
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer import Trainer
from fastcrop.training.trainer.display import Display

_MEASURES = {"cache": "cache", "prefetch": "prefetching", "fused_optimizer": "fused optimiser"}
_GPU_MEASURES = {"bf16": "bf16", "compile": "compiling", "cuda_graph": "CUDA graph"}


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It holds the photo cache too, so that a benchmark leaves nothing in the user's."""
    with TemporaryDirectory() as scratch, environment({"FASTCROP_CACHE": f"{scratch}/cache"}):
        yield Path(scratch)


def epoch_jobs(
    name: str,
    recipe: Recipe,
    schedule: Schedule,
    settings: Settings,
    baselines: Callable[[Settings], Mapping[str, Runner]],
) -> Iterator[Job]:
    """The trainer as a long run has it and, on a GPU, eager too. The baselines are given its dtype."""
    keep_freed_memory()  # as `fastcrop train` does; the baselines gain from it too
    bf16 = settings.dtype == compute_dtype(settings.device) == torch.bfloat16
    settings = replace(settings, dtype=torch.bfloat16 if bf16 else torch.float32)
    usual = Speedups(prefetch=settings.on_gpu, bf16=bf16, compile=settings.on_gpu and not settings.quick)
    trainer = partial(trainer_epoch, recipe, schedule, settings.device)
    job = partial(Job, count=len(recipe.load("train")), unit="photos")

    measures = {} if settings.quick else _MEASURES | (_GPU_MEASURES if settings.on_gpu else {})
    toggled = {}
    for measure, label in measures.items():
        on = getattr(usual, measure)
        if on or measure == "prefetch":
            name_of_row = f"fastcrop, {'no' if on else 'with'} {label}"
            toggled[name_of_row] = trainer(replace(usual, **{measure: not on}), [])
    said = [f"{recipe.config.image_size} px, batch {schedule.batch_size}."]
    peers = {**baselines(settings), **toggled}
    yield job(name, ours=trainer(usual, said), peers=peers, remark=lambda: " ".join(said))
    if settings.on_gpu:
        eager = replace(usual, compile=False, cuda_graph=False)
        yield job(f"{name}, eager", ours=trainer(eager, []), peers=baselines(settings))


@contextmanager
def trainer_epoch(
    recipe: Recipe, schedule: Schedule, device: torch.device, speedups: Speedups, said: list[str]
) -> Iterator[Work]:
    """`said` receives what the trainer says about compiling and capturing its step."""
    if speedups.compile:
        torch.compiler.reset()  # past Dynamo's limit of variants it would silently run uncompiled
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()  # or a baseline's peak would rule out the CUDA graph
    heard: list[str] = []  # what it says while starting is dropped
    with swapped(Display, "say", lambda _, text: heard.append(text)), TemporaryDirectory() as out:
        trainer = Trainer(recipe, schedule, out, device.type, speedups)
        heard = said
        yield lambda: deque(trainer.steps(trainer.position.step + trainer.epoch_steps), maxlen=0)
