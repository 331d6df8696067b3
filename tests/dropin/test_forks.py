"""A project's own copy of mamba_ssm is found, and runs its own Python."""

import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from fastcrop.dropin.imports import mamba_files
from fastcrop.nn import Mamba
from tests.dropin.helpers import write

MODEL = "from mamba_ssm import Mamba"
# Like mamba_ssm 1.x's: a kernel that needs a GPU, under Python that forks may change freely.
NORMS = """
class LayerNormFn:
    @staticmethod
    def apply(*args):
        raise RuntimeError("needs a GPU")

def rms_norm_fn(x, weight):
    return 2 * LayerNormFn.apply(x, weight, None, None, 0.25, False, False, True)
"""
STATE_UPDATE = """
def selective_state_update(state): raise RuntimeError("needs a GPU")
def selective_state_update_ref(state): return "its own reference"
"""


def fork(folder, **files):
    packages = {f"{package}__init__.py": "" for package in ("ops/", "ops/triton/", "utils/")}
    files = {"__init__.py": f"Mamba = {folder!r}", **packages, **files}
    return {f"{folder}/setup.py": ""} | {f"{folder}/mamba_ssm/{name}": text for name, text in files.items()}


@pytest.fixture
def imported(installed, monkeypatch):
    """The Mamba that a model gets, in a repository's subfolder."""

    def imported(files):
        write(installed, {"repo/README.md": "", "repo/code/nets/vmamba.py": MODEL, **files})
        monkeypatch.syspath_prepend(installed / "repo/code/nets")
        monkeypatch.chdir(installed / "repo/code")
        return import_module("vmamba").Mamba

    return imported


@pytest.mark.parametrize(
    "folder", ["repo", "repo/mamba-1p1p1", "repo/third_party/mamba", "repo/code/nets/kernels"]
)
def test_a_fork_that_was_never_installed_is_found(imported, folder):
    assert imported(fork(folder)) == folder


@pytest.mark.parametrize(
    "files",
    [
        fork("beside"),
        fork("beside") | {"README.md": "", "repo/.git/HEAD": ""},
        fork("repo/baselines/Vim/mamba") | {"repo/baselines/Vim/README.md": ""},
        fork("repo/env/src/mamba") | {"repo/env/pyvenv.cfg": ""},
    ],
)
def test_another_projects_fork_is_not_taken(imported, files):
    assert imported(files) is Mamba


def test_a_folder_that_others_can_write_to_is_not_searched(imported, installed):
    installed.chmod(0o1777)
    assert imported(fork("theirs") | {"README.md": ""}) is Mamba


def test_two_forks_are_refused_until_one_is_on_the_path(imported, installed, monkeypatch):
    with pytest.raises(ImportError, match=r"several copies of mamba_ssm, in .*repo.a and .*repo.b"):
        imported(fork("repo/a") | fork("repo/b"))
    monkeypatch.syspath_prepend(installed / "repo/b")
    assert imported({}) == "repo/b"


def test_a_fork_that_imports_itself_under_two_names(installed):
    files = {
        "__init__.py": "from fork.mamba_ssm.block import Mamba",
        "block.py": "import mamba_ssm.ops; Mamba = 1",
    }
    write(installed, fork("fork", **files))
    assert import_module("fork.mamba_ssm").Mamba == import_module("mamba_ssm").Mamba == 1


def test_an_unbuilt_checkout_does_not_hide_the_package(installed):
    write(installed, {"selective_scan/setup.py": ""})
    assert callable(import_module("selective_scan").selective_scan_fn)


@pytest.fixture
def norms(installed, monkeypatch):
    monkeypatch.setitem(
        mamba_files.STOCK_NORMS, mamba_files.fingerprint(NORMS), "mamba_ssm.ops.triton.layernorm"
    )

    def norms(source, package="mamba_ssm"):
        write(installed, fork("fork", **{"ops/triton/layernorm.py": source}))
        return import_module(f"{package}.ops.triton.layernorm")

    return norms


@pytest.mark.parametrize("package", ["mamba_ssm", "fork.mamba_ssm"])
def test_released_norm_kernels_are_replaced_under_the_forks_python(norms, package):
    x = torch.randn(2, 5)
    module = norms(NORMS.replace("raise", "# a comment\n        raise"), package)
    torch.testing.assert_close(module.rms_norm_fn(x, torch.ones(5)), 2 * F.rms_norm(x, [5], eps=0.25))


def test_edited_norm_kernels_are_kept(norms, caplog):
    with pytest.raises(RuntimeError, match="needs two GPUs"):
        norms(NORMS.replace("a GPU", "two GPUs")).rms_norm_fn(None, None)
    assert "kept the norms in" in caplog.text


def test_norms_without_triton(norms):
    with pytest.raises(ImportError, match="a_missing_triton"):
        norms("import a_missing_triton" + NORMS.replace("a GPU", "two GPUs"))
    assert norms("import a_missing_triton" + NORMS).RMSNorm(3)(torch.ones(3)).allclose(torch.ones(3))


def test_what_else_would_stop_a_fork(installed):
    generation = "from a_later_transformers import GreedySearchDecoderOnlyOutput"
    files = {
        "utils/generation.py": generation,
        "utils/hf.py": "1 / 0",
        "ops/triton/selective_state_update.py": STATE_UPDATE,
    }
    write(installed, fork("fork", **files))
    assert import_module("mamba_ssm.utils.generation").InferenceParams(4, 2).seqlen_offset == 0
    assert import_module("mamba_ssm.ops.triton.layernorm").RMSNorm(3).eps == 1e-5  # as 2.x lacks it
    update = import_module("mamba_ssm.ops.triton.selective_state_update").selective_state_update
    assert update(torch.ones(1)) == "its own reference"
    with pytest.raises(ZeroDivisionError):
        import_module("mamba_ssm.utils.hf")
    assert sys.modules["mamba_ssm"].Mamba == "fork"
