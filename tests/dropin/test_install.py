import re
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
import torch

from fastcrop.cli import main
from fastcrop.dropin import install, mamba_ssm, vmamba
from fastcrop.dropin.stand_ins import MODULES
from fastcrop.dropin.stand_ins.scan_extensions import mamba_fwd, oflex_fwd
from fastcrop.nn import Mamba
from tests.dropin.helpers import write

# Like VMamba's: a PyTorch twin, an entry point that needs a GPU, and a name that only forks have.
CSM_TRITON = """
import torch
from fastcrop.dropin import vmamba

class CrossScanF(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *options):
        return vmamba.cross_scan_fn(x, *options)

def cross_scan_fn(x, in_channel_first=True, out_channel_first=True, one_by_one=False, scans=0,
                  force_torch=False):
    raise ValueError("needs a GPU")

CrossScanTriton = "the fork's"
"""
NO_TRITON = "import a_triton_that_is_missing"
EDITS = [("(x, *options)\n", "(x.flip(2), *options)\n"), ("scans=0", "scans=2")]
INTERFACE = "mamba_ssm.ops.selective_scan_interface"
OPTIONAL_EXTENSION = "try:\n import selective_scan_cuda\nexcept ImportError:\n selective_scan_cuda = None"
X = torch.arange(24.0).view(1, 2, 3, 4)


def test_a_broken_extension_is_passed_over_and_reported(project, monkeypatch, capsys, caplog):
    write(project, {f"selective_scan_cuda_core{EXTENSION_SUFFIXES[0]}": "built for another torch" * 9})
    with pytest.raises(ImportError):
        import_module("selective_scan_cuda_core")
    install()
    assert import_module("selective_scan_cuda_core").fwd is oflex_fwd
    assert "replaced the installed selective_scan_cuda_core, which does not import" in caplog.text

    monkeypatch.setenv("COLUMNS", "500")
    monkeypatch.setattr("fastcrop.cli.doctor._AWKWARD_SHAPES", {})
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"^selective_scan_cuda_core +fastcrop +broken: ImportError: .*_core\.", text, re.M)
    assert re.search(r"^selective_scan_cuda_oflex +fastcrop +none", text, re.M)


def test_a_second_call_does_nothing(installed):
    finders = list(sys.meta_path)
    install()
    assert sys.meta_path == finders


def test_missing_packages_are_supplied_without_mamba_2(installed):
    for name, contents in MODULES.items():
        assert vars(import_module(name)).items() >= contents.items()
    assert import_module("mamba_ssm").Mamba is import_module("mamba_ssm.modules.mamba_simple").Mamba is Mamba
    assert import_module(INTERFACE).selective_scan_fn is mamba_ssm.selective_scan_fn
    with pytest.raises(ImportError):
        import_module("mamba_ssm.modules.mamba2")
    with pytest.raises(NotImplementedError, match="does not generate text"):
        import_module("mamba_ssm.utils.generation").GenerationMixin().generate("a prompt")


@pytest.mark.parametrize("imported_first", [False, True])
def test_an_installed_mamba_ssm_is_kept_and_gets_our_extension(project, imported_first):
    write(project, {"mamba_ssm/__init__.py": "Mamba = 1", "mamba_ssm/ops/__init__.py": ""})
    write(project, {"mamba_ssm/ops/selective_scan_interface.py": OPTIONAL_EXTENSION})
    if imported_first:
        import_module(INTERFACE)
    install()
    assert import_module(INTERFACE).selective_scan_cuda.fwd is mamba_fwd
    assert import_module("mamba_ssm").Mamba == 1


@pytest.mark.parametrize("name", ["csm_triton", "fork.csm_triton"])
def test_a_missing_csm_triton_is_supplied(installed, name):
    write(installed, {"fork/__init__.py": ""})
    assert import_module(name).cross_merge_fn is vmamba.cross_merge_fn


@pytest.mark.parametrize("name", ["csm_triton", "fork.csm_triton"])
def test_a_projects_csm_triton_takes_cpu_tensors_and_keeps_its_other_names(installed, name):
    write(installed, {"fork/__init__.py": "", name.replace(".", "/") + ".py": CSM_TRITON})
    module = import_module(name)
    assert torch.equal(module.cross_scan_fn(x=X, scans=2), vmamba.cross_scan_fn(X, scans=2))
    assert module.CrossScanTriton == "the fork's"


@pytest.mark.gpu
def test_a_gpu_keeps_the_projects_kernel(installed):
    write(installed, {"csm_triton.py": CSM_TRITON})
    with pytest.raises(ValueError, match="needs a GPU"):
        import_module("csm_triton").cross_scan_fn(X.cuda())


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_csm_triton_is_left_alone_even_behind_a_top_level_import(installed, edit):
    model = "from csm_triton import cross_scan_fn"
    write(installed, {"fork/__init__.py": model, "fork/csm_triton.py": CSM_TRITON.replace(*edit)})
    with pytest.raises(ValueError, match="needs a GPU"):
        import_module("fork").cross_scan_fn(X)


def test_a_csm_triton_that_does_not_load(installed):
    write(installed, {"csm_triton.py": CSM_TRITON + NO_TRITON, "fork/__init__.py": ""})
    write(installed, {"fork/csm_triton.py": CSM_TRITON.replace(*EDITS[0]) + NO_TRITON})
    with pytest.warns(RuntimeWarning, match=r"csm_triton\.py did not load .*a_triton_that_is_missing"):
        assert import_module("csm_triton").cross_scan_fn is vmamba.cross_scan_fn
    with pytest.raises(ImportError, match="a_triton_that_is_missing"):
        import_module("fork.csm_triton")


def test_coming_after_the_model_warns(project):
    write(project, {"csms6s.py": ""})
    import_module("csms6s")
    with pytest.warns(RuntimeWarning, match="came after the import of .*csms6s"):
        install()


@pytest.mark.filterwarnings("error")
def test_a_call_from_within_that_file_does_not(project):
    write(project, {"csms6s.py": "import fastcrop; fastcrop.dropin.install(); import selective_scan_cuda"})
    assert import_module("csms6s").selective_scan_cuda.fwd is mamba_fwd
