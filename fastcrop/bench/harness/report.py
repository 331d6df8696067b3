"""Benchmark results as tables for a person."""

from collections.abc import Iterator, Sequence

import torch
from rich.table import Table

from fastcrop.bench.harness.case import Measurement, Result
from fastcrop.bench.harness.job import JobResult
from fastcrop.bench.harness.machine import Limits


def limits_line(limits: Limits, dtype: str) -> str:
    return (
        f"Timing in {dtype}. Measured limits: {limits.bytes_per_second / 1e9:,.0f} GB/s, "
        f"{limits.flops_per_second / 1e9:,.0f} GFLOP/s."
    )


def table(title: str, results: Sequence[Result]) -> Table:
    """A row for fastcrop in each case, and one under it for each peer."""
    replayed = any(result.ours and result.ours.replay_seconds for result in results)
    grid = Table(title, "Pass", "Run by", box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ["ms", *["Eager ms"] * replayed, "MB", "Limit", "Speed-up"]:
        grid.add_column(heading, justify="right", no_wrap=True)

    def figures(measurement: Measurement, floor: float) -> list[str]:
        seconds = measurement.replay_seconds or measurement.seconds
        times = [seconds, measurement.seconds] if replayed else [seconds]
        share = floor / seconds
        return [
            *(_three_figures(1e3 * time) for time in times),
            "-" if measurement.peak_bytes is None else _three_figures(measurement.peak_bytes / 1e6),
            f"{share:.0%}" if share >= 0.01 else "<1%",
        ]

    for result in results:
        if result.ours is None:
            grid.add_row(result.name, _pass(result), "failed")
            continue
        ours = figures(result.ours, result.floor_seconds)
        grid.add_row(result.name, _pass(result), f"fastcrop {result.backend}", *ours, style="bold")
        for name, peer in result.peers.items():
            ratio = f"{_three_figures(speed_up(result.ours, peer))}x"
            grid.add_row("", "", name, *figures(peer, result.floor_seconds), ratio)
    return grid


def job_table(title: str, results: Sequence[JobResult]) -> Table:
    grid = Table(title, "Run by", box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in "Seconds", "Rate", "Speed-up":
        grid.add_column(heading, justify="right", no_wrap=True)

    def figures(result: JobResult, seconds: float) -> list[str]:
        return [_three_figures(seconds), f"{_three_figures(result.count / seconds)} {result.unit}/s"]

    for result in results:
        if result.ours is None:
            grid.add_row(result.name, "skipped" if result.skipped else "failed")
            continue
        grid.add_row(result.name, "fastcrop", *figures(result, result.ours), style="bold")
        for name, seconds in result.peers.items():
            grid.add_row("", name, *figures(result, seconds), f"{_three_figures(seconds / result.ours)}x")
    return grid


def speed_up(ours: Measurement, peer: Measurement) -> float:
    """Like against like: graph replay only if both sides have it."""
    if ours.replay_seconds and peer.replay_seconds:
        return peer.replay_seconds / ours.replay_seconds
    return peer.seconds / ours.seconds


def notes(results: Sequence[Result | JobResult]) -> list[str]:
    def label(result: Result | JobResult) -> str:
        return f"{result.name} {_pass(result)}" if isinstance(result, Result) else result.name

    return [f"{label(result)}: {note}" for result in results for note in result.notes]


def legend(device: torch.device) -> Iterator[str]:
    yield "Speed-up: that peer's median time over fastcrop's. MB: peak tensor memory."
    yield "Limit: the least time that the measured limits allow, over the time taken."
    if device.type == "cuda":
        yield "ms is under CUDA graph replay from a cold cache, except for peers that loop in Python."


def _pass(result: Result) -> str:
    return "fwd+bwd" if result.backward else "fwd"


def _three_figures(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"
