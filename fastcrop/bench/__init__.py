"""Benchmarks beside the peers. A suite is a module with a `TITLE` and a `cases(settings)` generator."""

from fastcrop.bench import attention, backbone, ss2d

SUITES = {"ss2d": ss2d, "attention": attention, "backbone": backbone}
