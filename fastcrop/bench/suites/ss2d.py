"""The fused core, at the shapes of VMamba-T's stages."""

from collections.abc import Iterator
from itertools import product

from fastcrop import flops
from fastcrop.bench.harness.case import Case, Contender, Settings, differentiated, in_bf16
from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.ops.ss2d import backends, ss2d
from fastcrop.reference.ss2d import ss2d as reference_ss2d
from fastcrop.testing import ss2d_inputs

TITLE = "SS2D core"
_LONGEST_GPU_LOOP = 1024  # steps; each is a dozen launches

Row = tuple[int, int, int, int, int, int, bool]  # batch, H, W, D, R, N, and whether backward is run too


def stage(index: int, batch: int, pixels: int, states: int, backward: bool = True) -> Row:
    side, width = pixels // 4 >> index, 96 << index
    return batch, side, side, width if states == 1 else 2 * width, width // 16, states, backward


def rows(settings: Settings) -> list[Row]:
    if settings.on_gpu and settings.quick:
        return [stage(i, 16, pixels, states) for pixels, states in [(512, 1), (224, 16)] for i in (0, 2)]
    if settings.on_gpu:
        return [
            *(stage(i, batch, pixels, 1) for batch, pixels, i in product((16, 1, 128), (512, 224), range(4))),
            *(stage(i, 16, 224, 16) for i in range(4)),
            *(stage(2, batch, pixels, 16) for batch, pixels in [(1, 224), (128, 224), (16, 512)]),
            (16, 96, 160, 96, 6, 1, True),
            (16, 24, 40, 384, 24, 1, True),
            (5, 45, 77, 160, 10, 4, True),
        ]
    # The peers' loops over steps make large maps impractical backward: VMamba's is quadratic there.
    if settings.quick:
        return [stage(2, 1, 512, 1, False), stage(2, 2, 224, 1), stage(3, 1, 224, 16)]
    return [
        *(stage(i, 1, 512, 1, False) for i in range(4)),
        stage(0, 1, 224, 16, False),
        *(stage(i, 1, 224, 1) for i in range(4)),
        stage(2, 8, 224, 1),
        stage(2, 1, 224, 16),
        (3, 13, 22, 100, 7, 4, True),
    ]


def cases(settings: Settings) -> Iterator[Case]:
    yield from (case(row, settings) for row in rows(settings))
    yield from in_bf16(case, [stage(1, 1, 512, 1, False), stage(2, 8, 224, 1)], settings)


def case(row: Row, settings: Settings) -> Case:
    (batch, height, width, channels, rank, states, backward), device = row, settings.device
    inputs = ss2d_inputs(*row[:-1], dtype=settings.dtype, device=device)
    wanted = [tensor.requires_grad_() for tensor in inputs.values()] if backward else []
    peers = {}
    if vmamba_peer.runs_on(device):
        x = inputs["x"].detach().permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1).requires_grad_(backward)
        core, theirs = vmamba_peer.core(device, channels, rank, states), [x, *wanted[1:]] if backward else []
        work = differentiated(core, inputs | {"x": x}, theirs, settings)
        peers[vmamba_peer.label(device)] = Contender(work, replayable=settings.on_gpu)
    if not settings.on_gpu or (not peers and height * width <= _LONGEST_GPU_LOOP):
        peers["plain PyTorch"] = Contender(differentiated(reference_ss2d, inputs, wanted, settings), False)
    return Case(
        f"{batch}x{height}x{width}x{channels}, N={states}",
        backward,
        backends,
        Contender(differentiated(ss2d, inputs, wanted, settings)),
        peers,
        moved_bytes=inputs["x"].nbytes * (5 if backward else 2),
        flops=flops.ss2d(*(tensor.shape for tensor in inputs.values())) * (3 if backward else 1),
    )
