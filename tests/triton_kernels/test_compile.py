"""The kernels compile for real GPUs. Each test needs a process of its own, with the interpreter off."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.triton

KERNELS = {
    "ss2d_summarize",
    "ss2d_carry",
    "ss2d_forward",
    "ss2d_backward",
    "scan_summarize",
    "scan_carry",
    "scan_forward",
    "scan_backward",
    "attention_forward",
    "attention_backward",
}
SHARED_MEMORY = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}


@pytest.fixture
def python(pytestconfig):
    def run(*arguments):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        command = [sys.executable, *arguments]
        result = subprocess.run(
            command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(target, dtype, python):
    output = python("-m", "tools.kernel_costs", "--json", "--no-loops", "--target", target, "--dtype", dtype)
    rows = [json.loads(line) for line in output.splitlines()]
    assert {row["kernel"] for row in rows} == KERNELS
    assert [row for row in rows if row["shared"] > SHARED_MEMORY[target]] == []
    if target == "sm_90":
        assert [row for row in rows if row["spilled"]] == []


def test_the_scan_of_an_odd_length_compiles_for_amd(python):
    script = """
import torch
from tools.kernel_costs import compiling_for, launch_scan
with compiling_for("gfx942"):
    launch_scan(torch.bfloat16, 1, length=49)
"""
    python("-c", script)


def test_a_new_size_does_not_compile_again(python):
    script = """
import torch
from tools.kernel_costs import compiling_for, launch_attention, launch_scan, launch_ss2d
for size in [(2, 33, 20), (1, 1, 1), (16, 32, 32), (3, 7, 129)]:
    with compiling_for("sm_90") as launches:
        launch_ss2d(torch.bfloat16, 384, 24, 1, size)
        launch_attention(torch.bfloat16, True, (*size[:2], size[2] + 1))  # one key would be a broadcast
        launch_scan(torch.bfloat16, 1, 1 + size[0] % 2, 320 + 8 * size[2])
    print(*(launch.kernel.hash for launch in launches))
"""
    first, *others = python("-c", script).splitlines()
    assert len(first.split()) == 14
    assert others == [first] * 3


def test_loops_are_counted(python):
    script = """
import torch
from tools.kernel_costs import _cost, compiling_for, launch_attention
with compiling_for("sm_90") as launches:
    launch_attention(torch.bfloat16, False)
print(*(len(_cost(launch, "sm_90", True)["loops"]) for launch in launches))
"""
    assert python("-c", script).split() == ["1", "2"]


def test_the_assignment_compiles_once_and_stays_in_registers(python):
    script = """
from tools.kernel_costs import compiling_for, launch_assignment, resources
for target, Q, T in [("gfx942", 90, 37), ("sm_90", 90, 1), ("sm_90", 96, 3000)]:
    with compiling_for(target) as launches:
        launch_assignment(Q, T)
    if target == "sm_90":
        kernel = launches[0].kernel
        print(kernel.hash, kernel.metadata.shared, resources(kernel)["spilled"])
"""
    first, second = python("-c", script).splitlines()
    assert first == second
    assert first.split()[1:] == ["0", "0"]
