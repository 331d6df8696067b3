"""With --strict-skips, a test may skip only for a missing GPU, peer or outside data."""

import re

import pytest

# A peer is another project's code, and the teacher's encoders are outside data.
EXCUSED = re.compile(r"needs .*(GPU|on PYTHONPATH|FASTCROP_TEST_DATA|the teacher extra|downloads)")


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help=__doc__)


def _fail_if_unexcused(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--strict-skips"):
        reason = report.longrepr[2]
        if not EXCUSED.search(reason):
            report.outcome, report.longrepr = "failed", f"{reason}. {__doc__}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_unexcused((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_unexcused((yield), collector.config)
