"""The fused core, at the shapes of VMamba-T's stages."""

from collections.abc import Iterator

from torch import Tensor, nn

from fastcrop import flops
from fastcrop.bench import vmamba_peer
from fastcrop.bench.case import Case, Contender, Settings, differentiated
from fastcrop.bench.inputs import ss2d_inputs
from fastcrop.ops.ss2d import backends, ss2d
from fastcrop.reference.ss2d import ss2d as reference_ss2d

TITLE = "SS2D core"

Shape = tuple[int, int, int, int, int, int]  # batch, H, W, D, R, N


def _stage(index: int, batch: int, pixels: int, states: int) -> Shape:
    side, width = pixels // 4 >> index, 96 << index
    return batch, side, side, width if states == 1 else 2 * width, width // 16, states


def _shapes(settings: Settings) -> list[tuple[Shape, bool]]:
    """Each shape, and whether it is also run backward."""
    if settings.on_gpu:
        stages = (0, 2) if settings.quick else range(4)
        shapes = [_stage(i, 16, 512, 1) for i in stages] + [_stage(i, 16, 224, 16) for i in stages]
        if not settings.quick:
            shapes += [_stage(i, batch, 224, 1) for batch in (1, 128) for i in stages] + [
                (5, 45, 77, 160, 10, 4)
            ]
        return [(shape, True) for shape in shapes]
    # The peers' loops over steps make large maps impractical backward: VMamba's is quadratic there.
    if settings.quick:
        return [(_stage(2, 1, 512, 1), False), (_stage(2, 2, 224, 1), True), (_stage(3, 1, 224, 16), True)]
    forward = [_stage(i, 1, 512, 1) for i in range(4)] + [_stage(0, 1, 224, 16)]
    both = [_stage(i, 1, 224, 1) for i in range(4)] + [_stage(2, 8, 224, 1), _stage(2, 1, 224, 16)]
    return [(shape, False) for shape in forward] + [
        (shape, True) for shape in [*both, (3, 13, 22, 100, 7, 4)]
    ]


def cases(settings: Settings) -> Iterator[Case]:
    for shape, backward in _shapes(settings):
        inputs = ss2d_inputs(*shape, dtype=settings.dtype, device=settings.device)
        wanted = [tensor.requires_grad_() for tensor in inputs.values()] if backward else []
        peers = {}
        if vmamba_peer.is_installed():
            peers[vmamba_peer.label(settings.device)] = _vmamba_core(inputs, backward, settings)
        if not any(peer.replayable for peer in peers.values()):
            peers["plain PyTorch"] = Contender(
                differentiated(reference_ss2d, inputs, wanted, settings), False
            )
        batch, height, width, channels, _, states = shape
        yield Case(
            f"{batch}x{height}x{width}x{channels}, N={states}",
            backward,
            backends,
            Contender(differentiated(ss2d, inputs, wanted, settings)),
            peers,
            moved_bytes=inputs["x"].nbytes * (5 if backward else 2),
            flops=flops.ss2d(*(tensor.shape for tensor in inputs.values())) * (3 if backward else 1),
        )


def _vmamba_core(inputs: dict[str, Tensor], backward: bool, settings: Settings) -> Contender:
    """Its fastest type, v05, from cross-scan to merge, on the channels-first map that it prefers."""
    parameters = {name: tensor for name, tensor in inputs.items() if name != "x"}
    (_, channels, rank), states = inputs["dt_projs_weight"].shape, inputs["A_logs"].shape[1]
    layer = vmamba_peer.load(settings.device).SS2D(
        channels, states, 1.0, rank, forward_type="v05_onnone_noz", channel_first=True
    )
    for name, tensor in parameters.items():
        setattr(layer, name, nn.Parameter(tensor.detach()))
    x = inputs["x"].detach().permute(0, 3, 1, 2).contiguous().requires_grad_(backward)
    wanted = [x, *(getattr(layer, name) for name in parameters)] if backward else []
    work = differentiated(layer.forward_core, {"x": x}, wanted, settings)
    return Contender(lambda: work().permute(0, 2, 3, 1), vmamba_peer.has_kernel(settings.device))
