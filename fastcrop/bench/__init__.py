"""Benchmarks beside the peers. A suite is a module with a `TITLE` and a `cases(settings)` generator."""

from fastcrop.bench import attention, backbone, selective_scan, ss2d

SUITES = {"ss2d": ss2d, "scan": selective_scan, "attention": attention, "backbone": backbone}
