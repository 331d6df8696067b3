"""Time the operators, models and commands beside whichever peers are installed."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import torch
from rich.console import Console

from fastcrop.bench import SUITES, load_suite

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer and smaller cases, timed briefly")
    add("--only", nargs="+", choices=SUITES, default=list(SUITES), help="the tables to run (default: all)")
    add("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    add("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here, as it is made")


def run(args: Namespace) -> int:
    from fastcrop.bench.harness import machine, report
    from fastcrop.bench.harness.case import Result, Settings, run_case
    from fastcrop.bench.harness.job import Job, JobResult, run_job
    from fastcrop.bench.peers import vmamba

    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, but torch sees no GPU")
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype_name = args.dtype or ("bf16" if device.type == "cuda" else "fp32")
    settings = Settings(device, _DTYPES[dtype_name], args.quick)
    description, limits = machine.describe(device), machine.measure_limits(device, settings.dtype)
    recorded: list[dict[str, object]] = []

    def save() -> None:
        if args.json:
            record = {
                "machine": description,
                "dtype": dtype_name,
                "limits": asdict(limits),
                "results": recorded,
            }
            args.json.write_text(json.dumps(record) + "\n")

    save()
    console = Console(markup=False, highlight=False)
    console.print(machine.summary(description), report.limits_line(limits, dtype_name), sep="\n")
    failed = False
    for name in args.only:
        suite = load_suite(name)
        results: list[Result | JobResult] = []
        with console.status(suite.TITLE) as status:
            for case in suite.cases(settings):
                status.update(f"{suite.TITLE}: {case.name}")
                results.append(
                    run_job(case, settings) if isinstance(case, Job) else run_case(case, settings, limits)
                )
                recorded.append({"suite": name, **asdict(results[-1])})
                save()
        if cases := [result for result in results if isinstance(result, Result)]:
            console.print("", report.table(suite.TITLE, cases), *report.notes(cases), sep="\n")
        if jobs := [result for result in results if isinstance(result, JobResult)]:
            console.print("", report.job_table(suite.TITLE, jobs), *report.notes(jobs), sep="\n")
        failed |= any(case.ours is None for case in cases)
        failed |= any(job.ours is None and not job.skipped for job in jobs)
    console.print("", *report.legend(device), *vmamba.advice(device), sep="\n")
    return int(failed)
