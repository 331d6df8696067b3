"""Running pytest once for each stage, and stopping it when its share of the time is spent."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from tools.gpu_check import records

ROOT = Path(__file__).parents[2]


class Stage(NamedTuple):
    name: str
    minutes: float  # scaled to fit the budget; what a stage leaves goes to the later ones
    arguments: Sequence[str]  # pytest's
    workers: int = 1
    patience: float = 45  # seconds after which one item counts as hung


def run_stages(stages: Sequence[Stage], only: str, seconds: float, folder: Path) -> list[records.Record]:
    deadline, results = time.monotonic() + seconds, folder.resolve() / "results.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    results.touch(exist_ok=False)
    with (folder / "log.txt").open("a") as log:
        for index, stage in enumerate(stages):
            start = time.monotonic()
            limit = (deadline - start) * stage.minutes / sum(later.minutes for later in stages[index:])
            print(f"{stage.name}: up to {limit:.0f} s", flush=True)
            ending = _run(_command(stage, only, results), _environment(stage), limit, log)
            records.append(results, stage=stage.name, ending=ending, seconds=time.monotonic() - start)
            if ending == "interrupted":
                break
    return records.read(results)


def _command(stage: Stage, only: str, results: Path) -> list[str]:
    # Even one worker is xdist's, which replaces a worker that dies and goes on with the next item.
    return [
        *(sys.executable, "-m", "pytest", *stage.arguments, "-k", only, "-q", "--tb=short"),
        "--continue-on-collection-errors",
        *("-p", "no:cacheprovider", "-p", "xdist.plugin", "-p", "tools.gpu_check.plugin"),
        *(f"--numprocesses={stage.workers}", "--maxschedchunk=1", "--max-worker-restart=1000"),
        *(f"--stage={stage.name}", f"--results={results}", f"--patience={stage.patience}"),
    ]


def _environment(stage: Stage) -> dict[str, str]:
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    crowded = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    return environment | crowded if stage.workers > 1 else environment


def _run(command: list[str], environment: dict[str, str], limit: float, log: IO[str]) -> str:
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
    )
    try:
        status = process.wait(limit)
        passed_failed_or_empty = status in (0, 1, 5)
        return "finished" if passed_failed_or_empty else f"pytest ended with {status}, see log.txt"
    except subprocess.TimeoutExpired:
        return "out of time"
    except KeyboardInterrupt:
        return "interrupted"
    finally:  # nothing may be left to disturb the next stage's timings
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
