"""The records as a page of text. What needs attention comes last."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from tools.gpu_check.records import Record

_MOST_FAILURES = 15


def summarise(records: list[Record]) -> tuple[str, bool]:
    """The text, and whether everything that was planned ran and nothing failed."""
    items: dict[str, Record] = {}
    for record in records:  # a crash that follows a failure must not replace it
        if "item" in record and items.get(record["item"], {}).get("outcome") != "failed":
            items[record["item"]] = record
    failures = [item for item in items.values() if item["outcome"] == "failed"]
    planned = {item for record in records for item in record.get("planned", [])}

    def figures(kind: str) -> list[Any]:
        return [item["figures"][kind] for item in items.values() if kind in item["figures"]]

    sections = [
        [*dict.fromkeys(figures("remark"))],
        [*_sweep(figures("sweep"))],
        [*_timings(figures("timing"))],
        [*_means(figures("timing"))],
        [*_skips(list(items.values()))],
        [*_failures(failures)],
        [*_stages(records, items)] if planned else [*_stages(records, items), "Nothing was run."],
    ]
    text = "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"
    finished = all(record["ending"] == "finished" for record in records if "ending" in record)
    return text, bool(planned) and finished and planned <= items.keys() and not failures


def _sweep(sweeps: list[Record]) -> Iterator[str]:
    if sweeps:
        yield "The best other candidate for each choice, and its speed-up of the whole operator:"
    for sweep in sweeps:
        ranked = sorted(sweep["speed_ups"], key=lambda entry: entry[-1])
        best = {question: f"{candidate} {speed_up:.2f}x" for question, candidate, speed_up in ranked}
        yield from (f"{sweep['shape']}: {question} = {entry}" for question, entry in sorted(best.items()))


def _timings(rows: list[Record]) -> Iterator[str]:
    if rows:
        yield "fastcrop's time, and each peer's over it; * marks the shapes that the sweep tunes on:"
    for row in sorted(rows, key=lambda row: row["suite"]):
        ratios = [f"{peer} {ratio:.2f}x" for peer, ratio in row["speed_ups"].items()]
        name = f"{row['suite']} {row['name']}{'' if row['backward'] else ', fwd'}{' *' * row['tuned']}"
        yield f"{name}: {', '.join([f'{1e3 * _seconds(row):.3g} ms', *ratios])}"
    for note, count in Counter(note[:160] for row in rows for note in row["notes"]).items():
        yield f"{count} x {note}"


def _seconds(row: Record) -> float:
    return row["ours"]["replay_seconds"] or row["ours"]["seconds"]


def _means(rows: list[Record]) -> Iterator[str]:
    groups = defaultdict(list)
    for row in rows:
        ratios = dict(row["speed_ups"])
        fallback = ratios.pop("fastcrop cuda", None)
        if ratios:
            kind = " ".join([row["suite"], *re.findall(r"N=\d+|compiled", row["name"])])
            fastest = min(ratios.values())
            groups[f"{kind}, {'tuned' if row['tuned'] else 'held out'}"].append((fastest, row["name"]))
            if fallback:
                groups[f"{kind}, CUDA C++"].append((fastest / fallback, row["name"]))
    for group, found in sorted(groups.items()):
        mean, (worst, name) = geometric_mean(ratio for ratio, _ in found), min(found)
        yield f"{group}: {mean:.2f}x the fastest peer over {len(found)} rows; worst {worst:.2f}x at {name}"


def _skips(items: list[Record]) -> Iterator[str]:
    reasons = Counter(
        item["detail"].removeprefix("Skipped: ") for item in items if item["outcome"] == "skipped"
    )
    return (f"{count} skipped: {reason[:90]}" for reason, count in reasons.items())


def _failures(failures: list[Record]) -> Iterator[str]:
    causes = defaultdict(list)
    for failure in failures:
        lines = failure["detail"].splitlines() or [""]
        causes[next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])[:160]].append(
            failure["item"]
        )
    for cause, (first, *others) in list(causes.items())[:_MOST_FAILURES]:
        yield f"FAILED {first}{f' and {len(others)} more' if others else ''}: {cause}"
    if len(causes) > _MOST_FAILURES:
        yield f"results.jsonl has {len(causes) - _MOST_FAILURES} more kinds of failure."


def _stages(records: list[Record], items: dict[str, Record]) -> Iterator[str]:
    for end in (record for record in records if "ending" in record):
        own = [record for record in records if record["stage"] == end["stage"]]
        names = {name for record in own for name in record.get("planned", [])}
        names |= {record["item"] for record in own if "item" in record}
        counts = Counter(items[name]["outcome"] if name in items else "not run" for name in names)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "no items"
        yield f"{end['stage']}: {end['ending']} after {end['seconds']:.0f} s; {tally}"
