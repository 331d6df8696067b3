"""Draw the README's chart from the results in docs/results/, and print the same figures as its table.

python -m tools.speed_chart
"""

import json
import math
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "images" / "speed.svg"


class Line(NamedTuple):
    work: str
    against: str
    suite: str
    cases: str = ""  # a pattern for the cases' names
    peers: str = ""  # and one for the peers', of which the fastest in each case counts
    backward: bool | None = None


_IN_FP32 = "^(?!.*bf16)"
LINES = [
    Line("SS2D core", "VMamba or plain PyTorch", "ss2d", _IN_FP32),
    Line("Selective scan", "mambapy or a compiled loop", "scan", _IN_FP32),
    Line("VMamba-T, forward and backward", "VMamba", "backbone", "^1x", backward=True),
    Line("VMamba-T, forward", "VMamba", "backbone", backward=False),
    Line("Mamba block", "mambapy or transformers", "mamba"),
    Line("Training a small AesCrop", "a plain loop on VMamba", "training", "aescrop", "VMamba"),
    Line("Biased attention", "SDPA", "attention", _IN_FP32),
    Line("SAMP-Net epoch", "the authors' code, tuned", "sampnet", "Epoch", "authors|tuned"),
    Line("Full-size crops of 12 MP JPEGs", "a plain loop or smartcrop", "crop", "saved"),
    Line("Thumbnails of 12 MP JPEGs", "libvips", "crop", "Thumbnails, JPEG"),
    Line("Thumbnails of 0.8 MP JPEGs", "libvips", "crop", "small JPEG"),
]
_LEFT, _TOP, _ROW, _DECADE, _LEAST = 400, 44, 24, 190, 0.2


def speed_ups(line: Line, results: list[dict[str, Any]]) -> list[float]:
    def seconds(measured: Any) -> float:
        return measured["seconds"] if isinstance(measured, dict) else measured

    return [
        min(seconds(peer) for name, peer in case["peers"].items() if re.search(line.peers, name))
        / seconds(case["ours"])
        for case in results
        if case["suite"] == line.suite
        and re.search(line.cases, case["name"])
        and line.backward in (None, case.get("backward"))
    ]


def figures() -> dict[Line, list[float]]:
    files = sorted((DOCS / "results").glob("cpu*.json"))
    results = [case for file in files for case in json.loads(file.read_text())["results"]]
    found = {line: speed_ups(line, results) for line in LINES}
    return dict(sorted(found.items(), key=lambda item: -geometric_mean(item[1])))


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}x"


def table() -> str:
    rows = [
        f"| {line.work} | {line.against} | {len(each)} | {times(geometric_mean(each))} | {times(min(each))} |"
        for line, each in figures().items()
    ]
    return "\n".join(["| Work | Against | Cases | Speed-up | Worst case |", "|---|---|---|---|---|", *rows])


def chart() -> str:
    def x(ratio: float) -> float:
        return round(_LEFT + _DECADE * math.log10(ratio / _LEAST), 1)

    bottom = _TOP + _ROW * len(LINES)
    parts = ['<text x="12" y="24" font-weight="bold">Speed-up over the fastest peer, on two CPU cores</text>']
    for ratio in 0.5, 1, 2, 5, 10, 20, 50:
        parts.append(
            f'<path d="M{x(ratio)} {_TOP - 4}V{bottom}" stroke="{"#333" if ratio == 1 else "#ddd"}"/>'
        )
        parts.append(
            f'<text x="{x(ratio)}" y="{bottom + 16}" text-anchor="middle" fill="#666">{ratio}x</text>'
        )
    for row, (line, each) in enumerate(figures().items()):
        ratio, y = geometric_mean(each), _TOP + _ROW * row
        colour = "#1c64b8" if ratio >= 1 else "#c8641e"
        parts += [
            f'<text x="12" y="{y + 14}">{line.work} <tspan fill="#777">against {line.against}</tspan></text>',
            f'<path d="M{x(1)} {y + 10}H{x(ratio)}" stroke="{colour}" stroke-width="16"/>',
            f'<text x="{x(max(ratio, 1)) + 6}" y="{y + 14}" font-weight="bold">{times(ratio)}</text>',
        ]
    head = f'viewBox="0 0 900 {bottom + 28}" font-family="Helvetica, Arial, sans-serif" font-size="13"'
    parts.insert(0, '<rect width="100%" height="100%" fill="#fff"/>')
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart())
    print(table())
