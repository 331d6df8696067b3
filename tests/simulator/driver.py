"""A stand-in CUDA driver, over which Triton's real compiler and launcher run on CPU tensors."""

import ctypes
import os
import subprocess
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler.compiler import CompiledKernel

from fastcrop.ops import backends
from fastcrop.triton_kernels.choice.plans import forget_plans
from tests.simulator import execute, ptx
from tools.offline_gpu import SHARED_BYTES, resources

_CALLBACK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_ssize_t, *[ctypes.c_uint] * 4, ctypes.POINTER(ctypes.c_void_p)
)


class Launch(NamedTuple):
    name: str
    hash: str  # differs between compilations
    grid: tuple[int, int, int]
    shared: int  # bytes
    registers: int
    spilled: int  # bytes
    counts: Counter  # over all threads: instructions, barriers, and bytes such as global_loaded


class StandIn(CudaDriver):
    """There is one in a process. Triton keeps what it compiles by device, so each architecture is one."""

    def __init__(self):
        self._folder = TemporaryDirectory()  # kept, since Triton links each launcher against the library
        self._library = _load_libcuda(self._folder.name)
        super().__init__()
        self.get_current_device = lambda: self.architecture
        self.get_device_capability = lambda _: divmod(self.architecture, 10)
        self.get_current_stream = lambda _: 0
        self._kernels, self._storages = {}, {}
        self._callback = _CALLBACK(self._on_launch)
        ctypes.c_void_p.in_dll(self._library, "on_launch").value = ctypes.cast(
            self._callback, ctypes.c_void_p
        ).value
        self._watch_kernels_and_tensors()
        triton.runtime.driver.set_active(self)
        torch.cuda.is_available = lambda: False
        torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
        backends._unsuited = lambda *_: None

    @contextmanager
    def running(self, architecture, executes=True, edit=None):
        """Yields the list of launches. `edit` changes each kernel's PTX before it runs."""
        self.architecture, self._executes, self._edit = architecture, executes, edit
        self.launches, self._errors = [], []
        ctypes.c_int.in_dll(self._library, "shared_bytes").value = SHARED_BYTES[f"sm_{architecture}"]
        forget_plans()
        try:
            yield self.launches
        finally:  # even if the launcher's own error was caught
            if self._errors:
                raise self._errors[0]

    def _watch_kernels_and_tensors(self):
        load, data_ptr = CompiledKernel._init_handles, torch.Tensor.data_ptr

        def load_and_note(kernel):
            load(kernel)
            self._kernels[kernel.function] = kernel

        def note_storage(tensor):
            """A launch may touch only the tensors whose address was taken since the last."""
            storage = tensor.untyped_storage()
            self._storages[storage.data_ptr()] = storage
            return data_ptr(tensor)

        CompiledKernel._init_handles, torch.Tensor.data_ptr = load_and_note, note_storage

    def _on_launch(self, function, x, y, z, threads, pointers):
        try:
            kernel, grid = self._kernels[function], (x, y, z)
            counts = self._execute(kernel, grid, threads, pointers) if self._executes else Counter()
            sizes = {"shared": kernel.metadata.shared, **_resources(kernel)}
            self.launches.append(Launch(kernel.name, kernel.hash, grid, counts=counts, **sizes))
        except BaseException as error:  # it cannot cross the C launcher
            self._errors.append(error)
            return 1
        finally:
            self._storages.clear()
        return 0

    def _execute(self, compiled, grid, threads, pointers):
        text = compiled.asm["ptx"]
        kernel = _parse(self._edit(text) if self._edit else text)
        parameters = {
            name: ctypes.string_at(pointers[index], size)
            for index, (name, size) in enumerate(kernel.parameters)
        }
        storages = {address: storage.nbytes() for address, storage in self._storages.items() if address}
        return execute.launch(kernel, grid, threads, compiled.metadata.shared, parameters, storages)


_parse, _resources = cache(ptx.parse), cache(resources)


def _load_libcuda(folder):
    library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}", source, "-o", library]
    subprocess.run(command, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    return ctypes.CDLL(str(library))
