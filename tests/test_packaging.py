"""Installing the package, and using it away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from fastcrop.ops.native import instruction_set

USE = """
import sys
import fastcrop, torch
unwanted = {"triton", "scipy", "cv2", "PIL", "fastcrop.training", "torch._dynamo"}
assert not unwanted & set(sys.modules) and not torch.cuda.is_initialized()
assert fastcrop.__file__.startswith(sys.argv[1])

from fastcrop.bench.inputs import ss2d_inputs
from fastcrop.bench.numerics import in_float64, output_and_gradients, relative_error
from fastcrop.reference.ss2d import ss2d as reference
import fastcrop.cli, fastcrop.triton_kernels.attention.launch, fastcrop.triton_kernels.ss2d.launch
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
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def install(source, folder, check=True, **variables):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--target", folder / "site"
    return run(sys.executable, "-m", "pip", "install", *options, source, cwd=folder, check=check, **variables)


def use(folder, **variables):
    return run(sys.executable, "-c", USE, folder, cwd=folder, PYTHONPATH=str(folder / "site"), **variables)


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
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=checkout)
    (wheel,) = tmp_path.glob("fastcrop-*-py3-none-*.whl")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"fastcrop"}

    install(wheel, tmp_path)
    assert (tmp_path / "site" / "bin" / "fastcrop").exists()
    ladder = ["avx512", "avx2", "default"]
    for instructions in ladder[ladder.index(instruction_set()) :]:
        assert use(tmp_path, ATEN_CPU_CAPABILITY=instructions).stdout.split() == ["cpu", instructions]


def test_a_git_url(checkout, tmp_path):
    install(f"git+{checkout.as_uri()}", tmp_path)
    assert use(tmp_path).stdout.split()[0] == "cpu"


def test_with_no_compiler_it_installs_and_warns_once(checkout, tmp_path):
    refused = install(checkout, tmp_path, check=False, CXX="no-such-compiler", FASTCROP_REQUIRE_NATIVE="1")
    assert refused.returncode != 0
    assert "no-such-compiler" in refused.stdout + refused.stderr

    install(checkout, tmp_path, CXX="no-such-compiler")
    result = use(tmp_path)
    assert result.stdout.split()[0] == "reference"
    assert result.stderr.count("was not built") == 1
