import os
import subprocess
import sys

import pytest

from fastcrop.cli import main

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
    import selective_scan_cuda_oflex
    print("rank", os.environ["RANK"], "worker has", selective_scan_cuda_oflex.fwd.__module__)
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
    assert (code, output, errors) == python(*words)
    assert "still run" in output
    assert errors.endswith("ValueError: the script's own\n")


def test_torchrun_and_the_workers_that_its_ranks_spawn(python, tmp_path):
    (tmp_path / "train.py").write_text(SPAWN)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    code, output, errors = python("-m", "fastcrop", "run", *torchrun, "train.py")
    assert (code, output) == (0, "rank 0 worker has fastcrop.dropin.extensions\n"), errors


def test_a_program_and_its_exit_code(python):
    assert python("-m", "fastcrop", "run", "sh", "-c", "exit 7")[0] == 7


@pytest.mark.parametrize(("words", "message"), [([], "name a script"), (["trian.py"], "trian.py is neither")])
def test_a_missing_script_is_one_line(words, message, capsys):
    assert main(["run", *words]) == 1
    assert capsys.readouterr().err.startswith(f"fastcrop run: {message}")
