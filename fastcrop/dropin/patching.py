"""`fastcrop.patch`: giving an existing model's SS2D layers the fused core."""

from dataclasses import dataclass, field

from torch import nn

from fastcrop.dropin.equivalence import NotEquivalent, equivalent_form
from fastcrop.dropin.fused_layer import Fused, fuse, later_change
from fastcrop.nn import SS2D


@dataclass
class PatchReport:
    """Layers by their names in `model.named_modules()`. Print it."""

    fused: list[str] = field(default_factory=list)
    already_fused: list[str] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # each with its reason

    def __str__(self) -> str:
        outcomes = dict.fromkeys(self.fused, "fused") | dict.fromkeys(self.already_fused, "already fused")
        outcomes |= {name: f"declined: {reason}" for name, reason in self.declined.items()}
        if not outcomes:
            return "fastcrop.patch found no SS2D layers"
        lines = (f"  {name or '(the model itself)'}: {outcome}" for name, outcome in outcomes.items())
        return "\n".join([f"fastcrop.patch fused {len(self.fused)} of {len(outcomes)} SS2D layers", *lines])


def patch(model: nn.Module) -> PatchReport:
    """Give `model`'s SS2D layers the fused core, in place, keeping their parameters and state dict.

    A layer is changed only if a copy of it, with perturbed parameters, gives the same output and
    gradients both ways, in training and in evaluation mode. Its own forward must therefore run
    where the model is: see `fastcrop.dropin.install`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    report = PatchReport()
    for name, layer in model.named_modules():
        if isinstance(layer, SS2D) or (isinstance(layer, Fused) and not later_change(layer)):
            report.already_fused.append(name)
        elif type(layer).__name__.endswith("SS2D") or "A_logs" in dict(layer.named_parameters(recurse=False)):
            try:
                fuse(layer, equivalent_form(layer))
            except NotEquivalent as reason:
                report.declined[name] = str(reason)
            else:
                report.fused.append(name)
    return report
