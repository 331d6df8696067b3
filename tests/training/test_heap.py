import platform
import subprocess
import sys

import pytest

from fastcrop.training import heap

COUNT_FAULTS = """
import resource, runpy, sys
if sys.argv[2] == "keep":
    runpy.run_path(sys.argv[1])["keep_freed_memory"]()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"1" * 2**20 for _ in range(64)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is tuned")
def test_a_later_step_faults_no_pages_in():
    usual, kept = (
        int(subprocess.check_output([sys.executable, "-c", COUNT_FAULTS, heap.__file__, mode]))
        for mode in ("usual", "keep")
    )
    assert kept < usual / 10
