"""What a run changes: the weights, the optimiser's state and the weights' moving average."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from fastcrop.training.schedule import Schedule
from fastcrop.training.trainer.muon import Muon, suits_muon
from fastcrop.training.weights import load_exactly


class Learner:
    """Its settings are tensors on the model's device, so that a CUDA graph of `update` follows them."""

    def __init__(self, model: nn.Module, schedule: Schedule, *, fused: bool) -> None:
        self.model, self.schedule, self.fused = model, schedule, fused
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        matrices = [
            p for name, p in model.named_parameters() if schedule.optimizer == "muon" and suits_muon(name, p)
        ]
        self.muon = Muon(matrices, schedule.weight_decay, self.device)
        optimizer = torch.optim.Adam if schedule.optimizer == "adam" else torch.optim.AdamW
        self.optimizer = optimizer(self._groups(), fused=fused or None)
        self.average = deepcopy(model) if schedule.average_decay else None
        self._average_weight = torch.zeros((), device=self.device)
        self._buffers = saved_buffers(model)
        self._earlier_buffers = [buffer.clone() for buffer in self._buffers]
        self._averaged = [] if self.average is None else [_changing(self.average), _changing(model)]

    def _groups(self) -> list[dict]:
        schedule, groups = self.schedule, dict[tuple[float, float], list[nn.Parameter]]()
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and parameter not in self.muon.momenta:
                rate = (
                    schedule.backbone_learning_rate
                    if name.startswith("backbone.")
                    else schedule.learning_rate
                )
                decay = 0.0 if getattr(parameter, "_no_weight_decay", False) else schedule.weight_decay
                groups.setdefault((rate, decay), []).append(parameter)
        zero = torch.zeros((), device=self.device)
        return [
            {
                "params": p,
                "lr": zero.clone() if self.fused else 0.0,
                "initial_lr": rate,
                "weight_decay": decay,
            }
            for (rate, decay), p in groups.items()
        ]

    @property
    def result(self) -> nn.Module:
        """The model that is validated and saved."""
        return self.model if self.average is None else self.average

    def set_step(self, step: int, rate_factor: float) -> None:
        for group in self.optimizer.param_groups:
            rate = rate_factor * group["initial_lr"]
            group["lr"] = group["lr"].fill_(rate) if self.fused else rate
        self.muon.rate.fill_(rate_factor * self.schedule.backbone_learning_rate)
        self._average_weight.fill_(self.schedule.average_weight(step))

    def remember_buffers(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._earlier_buffers, self._buffers)

    def keep_buffers_if(self, keep: Tensor) -> None:
        """Running statistics take a batch in before anyone knows that it is bad."""
        for buffer, earlier in zip(self._buffers, self._earlier_buffers, strict=True):
            torch.where(keep, buffer, earlier, out=buffer)

    @torch.no_grad()
    def update(self, loss: Tensor) -> Tensor:
        """Apply the gradients, and return their norm. If it or the loss is not finite, nothing changes."""
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.schedule.max_gradient_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self.schedule.max_gradient_norm, norm)
        finite = loss.isfinite() & norm.isfinite()
        if self.fused:
            # GradScaler's way to make the kernel skip a step, unknown to the host.
            self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
            for group in self.optimizer.param_groups:  # it is the same kernel, but PyTorch checks the flag
                group["capturable"] = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        if self.fused or finite:
            self.optimizer.step()
        self.muon.step(finite)
        self.keep_buffers_if(finite)
        if self._averaged:
            moves = torch._foreach_sub(*reversed(self._averaged))
            torch._foreach_mul_(moves, self._average_weight * finite)
            torch._foreach_add_(self._averaged[0], moves)
        return norm

    def state(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict(prefix="model/")
        if self.average is not None:
            tensors |= self.average.state_dict(prefix="average/")
        for name, parameter in self.model.named_parameters():
            for moment, tensor in self.optimizer.state.get(parameter, {}).items():
                tensors[f"{moment}/{name}"] = tensor
            if parameter in self.muon.momenta:
                tensors[f"momentum/{name}"] = self.muon.momenta[parameter]
        return tensors

    def restore(self, state: Mapping[str, Tensor], source: Path) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            part, name = key.split("/", 1)
            parts.setdefault(part, {})[name] = tensor
        load_exactly(self.model, parts.pop("model"), source)
        if self.average is not None:
            load_exactly(self.average, parts.pop("average", {}), source)
        parameters = dict(self.model.named_parameters())
        for name, tensor in parts.pop("momentum", {}).items():
            self.muon.momenta[parameters[name]].copy_(tensor)
        for moment, named in parts.items():
            for name, tensor in named.items():
                parameter = parameters[name]
                # The fused kernel walks memory, so a moment must be laid out as its parameter is.
                place = parameter.new_empty(()) if moment == "step" else torch.empty_like(parameter)
                self.optimizer.state[parameter][moment] = place.copy_(tensor)


def saved_buffers(model: nn.Module) -> list[Tensor]:
    saved = model.state_dict()
    return [buffer for name, buffer in model.named_buffers() if name in saved]


def _changing(model: nn.Module) -> list[Tensor]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [*trained, *(buffer for buffer in saved_buffers(model) if buffer.is_floating_point())]
