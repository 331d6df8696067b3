"""Installing the package, and using it away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial

import pytest

from fastcrop.ops.native import instruction_set

USE = """
import sys
import fastcrop, torch
unwanted = {"triton", "scipy", "cv2", "PIL", "fastcrop.training", "torch._dynamo"}
assert not unwanted & set(sys.modules) and not torch.cuda.is_initialized()
assert fastcrop.__file__.startswith(sys.argv[1])

from fastcrop.testing import ss2d_inputs
from fastcrop.testing import in_float64, output_and_gradients, relative_error
from fastcrop.reference.ss2d import ss2d as reference
import fastcrop.cli, fastcrop.triton_kernels.attention.launch, fastcrop.triton_kernels.dispatch.ss2d
import fastcrop.ops.native, fastcrop.training.aescrop.recipe
inputs, dy = ss2d_inputs(2, 5, 9, 37, 6, 3), torch.randn(2, 5, 9, 37)
actual = output_and_gradients(fastcrop.ss2d, inputs, dy)
expected = output_and_gradients(reference, in_float64(inputs), dy)
assert all(relative_error(actual[name], expected[name]) < 2e-5 for name in expected)
print(fastcrop.ops.ss2d.backends.in_use(torch.device("cpu"), torch.float32))
print(fastcrop.ops.native.instruction_set())
"""


def run(*command, cwd, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "FASTCROP_REQUIRE_NATIVE"}
    environment["FASTCROP_SKIP_CUDA"] = "1"  # the slowest part of a build
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def install(source, folder, check=True, **variables):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--target", folder / "site"
    return run(sys.executable, "-m", "pip", "install", *options, source, cwd=folder, check=check, **variables)


def use(folder, **variables):
    return run(sys.executable, "-c", USE, folder, cwd=folder, PYTHONPATH=str(folder / "site"), **variables)


def mock_toolkit(folder, works=True):
    """The environment for an nvcc that notes its arguments in `folder`/calls, and writes an empty file."""
    nvcc = folder / "bin" / "nvcc"
    nvcc.parent.mkdir(exist_ok=True)
    nvcc.write_text(
        '#!/bin/sh\n[ "$1" = --list-gpu-code ] && exec echo sm_70 sm_80 sm_86 sm_90 sm_120\n'
        f'echo "$@" >> "$CUDA_HOME/calls"\nfor last; do :; done\n{"touch $last" if works else "exit 1"}\n'
    )
    nvcc.chmod(0o755)
    return {"CUDA_HOME": str(folder), "FASTCROP_SKIP_CUDA": "0"}


@pytest.fixture(scope="module")
def checkout(pytestconfig, tmp_path_factory):
    """A clean copy of the working tree, as a git repository."""
    root, copy = pytestconfig.rootpath, tmp_path_factory.mktemp("check out")
    ignored = shutil.ignore_patterns(
        *(line.strip("/") for line in (root / ".gitignore").read_text().split()), ".git"
    )
    shutil.copytree(root, copy, symlinks=True, ignore=ignored, dirs_exist_ok=True)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "copy", cwd=copy)
    return copy


def test_a_wheel_built_from_the_sdist(checkout, tmp_path):
    with_cuda = {"FASTCROP_SKIP_CUDA": "0", "TORCH_CUDA_ARCH_LIST": "7.5"}  # the only test that compiles it
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=checkout, **with_cuda)
    (wheel,) = tmp_path.glob("fastcrop-*-py3-none-*.whl")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"fastcrop"}

    install(wheel, tmp_path)
    assert (tmp_path / "site" / "bin" / "fastcrop").exists()
    assert (tmp_path / "site/fastcrop/ops/libgpu_cuda.so").exists() or not shutil.which("nvcc")
    ladder = ["avx512", "avx2", "default"]
    for instructions in ladder[ladder.index(instruction_set()) :]:
        assert use(tmp_path, ATEN_CPU_CAPABILITY=instructions).stdout.split() == ["cpu", instructions]


def test_a_git_url_with_an_nvcc_that_fails(checkout, tmp_path):
    quick = """sh -c 'exec c++ "$@" -O0' --"""  # optimising takes most of a build's time
    install(f"git+{checkout.as_uri()}", tmp_path, CXX=quick, **mock_toolkit(tmp_path, works=False))
    assert use(tmp_path).stdout.split()[0] == "cpu"


def test_with_no_compiler_it_installs_and_warns_once(checkout, tmp_path):
    refused = install(checkout, tmp_path, check=False, CXX="no-such-compiler", FASTCROP_REQUIRE_NATIVE="1")
    assert refused.returncode != 0
    assert "no-such-compiler" in refused.stdout + refused.stderr

    install(checkout, tmp_path, CXX="no-such-compiler")
    result = use(tmp_path)
    assert result.stdout.split()[0] == "reference"
    assert result.stderr.count("was not built") == 1


@pytest.fixture
def build(checkout, tmp_path):
    """Builds a fresh copy in place, with a mock for the C++ compiler as well."""
    copy = shutil.copytree(checkout, tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("build"))
    compiler = "sh -c 'for last; do :; done; touch $last' --"
    return partial(run, sys.executable, "setup.py", "build_ext", "--inplace", cwd=copy, CXX=compiler)


@pytest.mark.parametrize(
    ("asked", "codes"),
    [("", "sm_70 sm_80 sm_90 compute_90"), ("12.0;3.5 8.6+PTX", "sm_86 sm_120 compute_120")],
)
def test_architectures_are_those_that_nvcc_knows_and_compile_once(asked, codes, build, tmp_path):
    variables = mock_toolkit(tmp_path) | {"TORCH_CUDA_ARCH_LIST": asked}
    build(**variables)
    calls = (tmp_path / "calls").read_text()
    assert re.findall(r",code=(\w+)", calls.splitlines()[0]) == codes.split()
    build(**variables)
    assert (tmp_path / "calls").read_text() == calls


@pytest.mark.parametrize("nvcc", ["missing", "failing"])
def test_without_a_cuda_build_no_old_library_stays_and_it_can_be_an_error(nvcc, build, tmp_path):
    variables = mock_toolkit(tmp_path, works=False)
    if nvcc == "missing":
        (tmp_path / "bin" / "nvcc").unlink()
        for program in "sh", "touch":
            (tmp_path / "bin" / program).symlink_to(shutil.which(program))
        variables["PATH"] = str(tmp_path / "bin")
    refused = build(check=False, FASTCROP_REQUIRE_NATIVE="1", **variables)
    assert refused.returncode != 0
    assert "csrc/cuda did not build" in refused.stderr

    libraries = tmp_path / "copy" / "fastcrop" / "ops"
    (libraries / "libgpu_cuda.so").touch()
    build(**variables)
    assert {path.name.split("_")[0] for path in libraries.glob("*.so")} == {"libcpu"}
