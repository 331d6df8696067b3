"""results.jsonl: for each stage its planned items, then each item's outcome, then how the stage ended."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def append(file: Path, **record: Any) -> None:
    with file.open("a") as lines:
        lines.write(json.dumps(record) + "\n")


def read(file: Path) -> list[Record]:
    return [json.loads(line) for line in file.read_text().splitlines()]
