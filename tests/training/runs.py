"""Small training runs, in this process and in others."""

import json
import multiprocessing
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from fastcrop.training import create_model
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.aescrop.recipe import CropRecipe
from fastcrop.training.recipe import Recipe, Split
from fastcrop.training.schedule import Schedule
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer import Trainer
from tests.golden import fill
from tests.training.samples import TINY_AESCROP

SCHEDULE = Schedule(epochs=3, batch_size=2, learning_rate=1e-2, backbone_learning_rate=1e-3, warmup_steps=2)

# Real processes, which share the seconds that importing PyTorch takes.
children = multiprocessing.get_context("forkserver")
children.set_forkserver_preload([__name__, "torch._dynamo", "torch.utils.tensorboard", "scipy.optimize"])


@dataclass(frozen=True)
class LineConfig:
    batch_norm: bool = False
    dropout: float = 0.0


class Line(nn.Module):
    architecture = "line"

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.backbone = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(2) if config.batch_norm else nn.Identity()

    def forward(self, images):
        return F.dropout(self.norm(self.backbone(images)), self.config.dropout, self.training).mean((1, 2, 3))


@dataclass
class Fit(Recipe):
    """A cheap task: five noisy examples, so three steps an epoch, of which only two have a target."""

    root: Path = Path()
    config: LineConfig = LineConfig()

    monitor = "error"
    lower_is_better = True
    draws = 1

    def build_model(self):
        return Line(self.config)

    def inputs(self):
        return {}

    def load(self, split):
        labelled = torch.tensor([1, 0, 0, 1, 0])
        labels = {
            "images": fill.noise("images", (5, 3, 3, 3)),
            "labelled": labelled,
            "index": torch.arange(5),
        }
        return Split([f"image {index}" for index in range(5)], labels=labels, counts={"targets": labelled})

    def losses(self, model, batch):
        answers = model(batch["images"] + batch["random"].view(-1, 1, 1, 1))
        fit = ((answers - 1) ** 2 * batch["labelled"]).sum() / batch["targets"]
        return {"loss": fit + 0.1 * (answers**2).sum() / batch["examples"], "fit": fit}

    def predict(self, model, batch):
        return {"answers": model(batch["images"]), "index": batch["index"]}

    def figures(self, predictions, data):
        assert torch.equal(predictions["index"], data.labels["index"])  # each example once, and in order
        return {"error": ((predictions["answers"] - 1) ** 2).mean().item()}


class Classify(Recipe):
    """A task that is not cropping: five images in two classes, so three steps an epoch."""

    monitor = "score"

    def __init__(self, spoil=lambda call, model, loss: loss, scores=()):
        self.spoil, self.calls, self.scores = spoil, 0, iter(scores)

    def build_model(self):
        model = create_model("vmamba", width=4, depths=(1,), mlp_ratio=0, num_classes=2)
        model.load_state_dict(
            fill.state_dict({key: value.shape for key, value in model.state_dict().items()})
        )
        model.register_buffer("batches_seen", torch.zeros(()))
        return model

    def inputs(self):
        return {"data": "noise"}

    def load(self, split):
        labels = {"images": fill.noise("images", (5, 3, 8, 8)), "classes": torch.arange(5) % 2}
        return Split([f"image {index}" for index in range(5)], labels=labels)

    def losses(self, model, batch):
        self.calls += 1
        model.batches_seen += 1
        loss = F.cross_entropy(model(batch["images"]), batch["classes"], reduction="sum") / batch["examples"]
        return {"loss": self.spoil(self.calls, model, loss)}

    def predict(self, model, batch):
        return {"logits": model(batch["images"])}

    def figures(self, predictions, data):
        return {"score": next(self.scores, 0.0)}


def cropper(root, **config):
    """AesCrop's recipe, with jitter and all its dropouts."""
    return CropRecipe(root, AesCropConfig(**TINY_AESCROP | config))


def start(recipe, out, schedule=SCHEDULE, device="cpu", **speedups):
    return Trainer(recipe, schedule, out, device, Speedups(**speedups))


def during_step(run, number, action):
    losses = run.recipe.losses

    def interrupted(*args):
        if run.position.step + 1 == number:
            action()
        return losses(*args)

    run.recipe.losses = interrupted
    return run


def contents(folder):
    """The files that are the same for every repeat of a run."""
    paths = (path for path in folder.iterdir() if path.name not in ("tensorboard", ".fastcrop.lock"))
    return {path.name: path.read_bytes() for path in paths}


def records(folder, holding="loss"):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if holding in line]


def exit_codes(*calls):
    """Makes each call, a function and its arguments, in a process of its own, all at once."""
    started = [children.Process(target=function, args=arguments) for function, *arguments in calls]
    for process in started:
        process.start()
    for process in started:
        process.join(120)
        process.kill()  # if it hangs
    return [process.exitcode for process in started]
