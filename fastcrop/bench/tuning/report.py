"""What `fastcrop tune` found, as Markdown for a bug report."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

from fastcrop.bench.tuning.sweep import Tuning


def lines(tuning: Tuning) -> Iterator[str]:
    times = [
        [
            found.workload.operator,
            found.workload.label,
            str(found.workload.dtype).removeprefix("torch."),
            *(
                f"{1e3 * found.seconds[name]:.3f}" if name in found.seconds else "-"
                for name in ("default", "tuned", "cuda")
            ),
        ]
        for found in tuning.findings
    ]
    yield from _table(["Operator", "Shape", "Dtype", "Default ms", "Tuned ms", "CUDA C++ ms"], *times)
    yield ""
    if tuning.winners:
        winners = ([*choice, f"{_speed_up(tuning, choice):.2f}x"] for choice in tuning.winners.items())
        yield from _table(["Choice", "Winner", "Speed-up"], *winners)
    else:
        yield "No candidate beat the defaults."
    notes = [
        f"{operator} in {dtype} now runs on CUDA C++, which was faster than Triton."
        for (operator, dtype), faster in tuning.cuda_is_faster.items()
        if faster
    ]
    rejections = defaultdict(list)
    for found in tuning.findings:
        for rejection in found.rejected.items():
            rejections[rejection].append(found.workload)
    for (subject, reason), (first, *others) in rejections.items():
        notes.append(f"Rejected {subject} at {first}{f' and {len(others)} more' if others else ''}. {reason}")
    if notes:
        yield ""
        yield from (f"- {note}" for note in notes)


def _speed_up(tuning: Tuning, choice: tuple[str, str]) -> float:
    return geometric_mean(found.speed_ups[choice] for found in tuning.findings if choice in found.speed_ups)


def _table(*rows: list[str]) -> Iterator[str]:
    """Never wrapped to the terminal's width, which would spoil it for pasting."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows[0], ["-" * width for width in widths], *rows[1:]:
        yield f"| {' | '.join(map(str.ljust, row, widths))} |"
