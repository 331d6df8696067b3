"""A pytest plugin that runs the "cpu" backend as aarch64 code under qemu: `pytest -p tests.aarch64`.

It needs Debian's g++-aarch64-linux-gnu and qemu-user. It builds without OpenMP, so that the threads are
those of macOS.
"""

import ctypes
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from fastcrop.ops import native

HERE = Path(__file__).parent
BUILD = "aarch64-linux-gnu-g++ -std=c++17 -O3 -ffp-contract=fast -Wall -Wno-psabi -Werror -pthread -rdynamic"
QEMU = "qemu-aarch64 -L /usr/aarch64-linux-gnu"


class Library:
    """Stands in for the shared library. Each call sends its tensors' memory there and back."""

    def __init__(self, runner):
        self.runner, self.calls = runner, 0

    def __getattr__(self, function):
        return partial(self.call, function)

    def call(self, function, reference):
        problem = reference._obj
        sizes = {storage.data_ptr(): storage.nbytes() for storage in problem.storages if storage.nbytes()}
        buffers = [ctypes.string_at(address, size) for address, size in sizes.items()]
        parts = [f"{function}\0".encode(), bytes(problem), struct.pack(f"{len(sizes)}Q", *sizes), *buffers]
        self.runner.stdin.write(struct.pack("Q", len(parts)))
        self.runner.stdin.writelines(struct.pack("Q", len(part)) + part for part in parts)
        self.runner.stdin.flush()
        (status,) = self.runner.stdout.read(1)
        for address, size in sizes.items():
            ctypes.memmove(address, self.runner.stdout.read(size), size)
        self.calls += 1
        return status


def packed_with_storages(pack, kind, fields):
    packed = pack(kind, fields)
    packed.storages = [value.untyped_storage() for value in fields.values() if torch.is_tensor(value)]
    return packed


@pytest.fixture(scope="session", autouse=True)
def _on_aarch64(tmp_path_factory):
    program = tmp_path_factory.mktemp("aarch64") / "runner"
    sources = sorted((HERE.parents[1] / "csrc/cpu").glob("*.cpp"))
    subprocess.run([*BUILD.split(), *sources, HERE / "runner.cpp", "-o", program], check=True)
    with (
        subprocess.Popen([*QEMU.split(), program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner,
        pytest.MonkeyPatch.context() as patch,
    ):
        library = Library(runner)
        patch.setattr(native, "cpu_library", lambda: library)
        patch.setattr(native, "_packed", partial(packed_with_storages, native._packed))
        yield
    assert library.calls, "no test reached the C++"
