import os
import re
import subprocess
import sys

import pytest

from fastcrop.cli import main
from fastcrop.dropin.imports import mamba_files, transformers_mamba
from fastcrop.dropin.stand_ins import EXTENSIONS, MODULES
from fastcrop.dropin.startup import sitecustomize

SHOW = """
import sys
print(__name__, __file__, sys.argv, sys.path[0], "torch" in sys.modules, sys.modules["__main__"].__spec__)
import sitecustomize
print(sitecustomize.MINE)
def fail():
    raise ValueError("the script's own")
try:
    fail()
except ValueError:
    import traceback; traceback.print_stack()
    raise
"""
SPAWN = """
import multiprocessing, os, sys
def work():
    import torch
    from mamba_ssm import Mamba
    print("rank", os.environ["RANK"], "worker has", *Mamba(4)(torch.ones(1, 3, 4)).shape)
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.fixture
def python(tmp_path, pytestconfig):
    path = os.pathsep.join([str(tmp_path / "site"), str(pytestconfig.rootpath)])

    def python(*words):
        result = subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        return result.returncode, result.stdout, result.stderr

    return python


def test_a_script_cannot_tell_it_from_python(python, tmp_path):
    for name, text in ("my project/train.py", SHOW), ("site/sitecustomize.py", "MINE = 'still run'"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    words = "my project/train.py", "--help", "-m", "--", "--version", "a b"
    code, output, errors = python("-m", "fastcrop", "run", *words)
    errors, _, closing_line = errors.partition("fastcrop was never called: ")
    assert (code, output, errors) == python(*words)
    assert closing_line == "the program failed before it reached a scan\n"
    assert "still run" in output
    assert errors.endswith("ValueError: the script's own\n")


def test_torchrun_and_the_workers_that_its_ranks_spawn(python, tmp_path):
    (tmp_path / "train.py").write_text(SPAWN)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    code, output, errors = python("-m", "fastcrop", "run", *torchrun, "train.py")
    assert (code, output) == (0, "rank 0 worker has 1 3 4\n"), errors
    assert errors.count("fastcrop ") == 1
    assert re.search(r"fastcrop served mamba_ssm; ran .*selective_scan \(cpu\)\n\Z", errors)


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([], "never called: the program imported nothing that fastcrop serves"),
        (["served b", "served a", "served b"], "a scan of its own, as some do without a GPU; it served a, b"),
        (["note kept the installed a", "ran norm (cpu)"], "fastcrop kept the installed a; ran norm (cpu)"),
    ],
)
def test_the_closing_line(records, words):
    assert words in sitecustomize.closing_line(records, failed=False)


def test_whatever_is_served_starts_the_installation():
    packages = {name.partition(".")[0] for name in (*EXTENSIONS, *MODULES, *mamba_files.ADAPTERS)}
    for name in *packages, transformers_mamba.MODULE, "models.csm_triton", "fork.mamba_ssm":
        assert sitecustomize.is_served(name), name
    assert not sitecustomize.is_served("fastcrop.ops.selective_scan")


def test_a_program_and_its_exit_code(python):
    assert python("-m", "fastcrop", "run", "sh", "-c", "exit 7")[0] == 7


@pytest.mark.parametrize(("words", "message"), [([], "name a script"), (["trian.py"], "trian.py is neither")])
def test_a_missing_script_is_one_line(words, message, capsys):
    assert main(["run", *words]) == 1
    assert capsys.readouterr().err.startswith(f"fastcrop run: {message}")
