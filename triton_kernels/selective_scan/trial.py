"""The self-check's trial of a tuned scan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcrop.reference.selective_scan import selective_scan as reference
from fastcrop.testing import exact_results, in_float64, scan_inputs
from fastcrop.triton_kernels.selective_scan.arguments import PLANES, TUNED_STATES, Scan
from fastcrop.triton_kernels.selective_scan.shape import Plan, Shape, describe


def try_scan(
    make_plan: Callable[[Shape], Plan], variant: Any, device: torch.device, *, dim: int, length: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A plan's results and the reference's, for two images of two groups, through y and the last state.

    `variant` has these fields of `Shape`: N, dtype, y_dtype, softplus, has_D, has_bias and gated.
    """
    inputs = scan_inputs(
        2, dim, length, variant.N, 2, gated=variant.gated, dtype=variant.dtype, device=device
    )
    inputs["A"] /= 8  # so that states outlast a chunk
    if not variant.softplus:  # steps must then be positive as they come
        inputs |= {name: inputs[name].abs() / 8 for name in ("delta", "delta_bias")}
    absent = {"D": not variant.has_D, "z": not variant.gated, "delta_bias": not variant.has_bias}
    inputs = {name: tensor for name, tensor in inputs.items() if not absent.get(name)}
    scan = Scan._make(inputs.get(name) for name in Scan._fields)

    dy = scan.u.flip(2).to(variant.y_dtype)
    shape = Shape.of(describe(scan, variant.softplus, dy))
    y, last_state = torch.empty_like(dy), scan.A.new_empty(2, dim, variant.N)
    checkpoints = scan.A.new_empty(shape.plane * (PLANES if variant.N in TUNED_STATES else 1))
    plan = make_plan(shape)
    plan.forward(scan, y, last_state, checkpoints)
    d_last_state = dy[..., : variant.N].float().contiguous()
    grads = plan.backward(scan, dy, d_last_state, checkpoints)._asdict()

    def both_outputs(**tensors: Tensor) -> Tensor:
        return torch.cat(reference(**tensors, delta_softplus=variant.softplus), dim=2)

    expected = exact_results(both_outputs, in_float64(inputs), torch.cat([dy.float(), d_last_state], dim=2))
    expected["output"], expected["last_state"] = expected["output"].split([length, variant.N], dim=2)
    return {"output": y, "last_state": last_state, **grads}, expected
