"""The kernels of csrc/cuda/, compiled by the C++ compiler and run on CPU tensors."""

import ctypes
import fcntl
import hashlib
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

from fastcrop.ops import backends, native

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# A GPU faults on a misaligned vector, and so must we. Control-flow protection would refuse the fibers.
FLAGS = "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -fcf-protection=none"
FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"


@cache
def library():
    """Built once for each state of the sources, however many processes ask."""
    sources = [*sorted((ROOT / "csrc/cuda").glob("*.cu")), HERE / "scheduler.cpp"]
    headers = [*sorted((ROOT / "csrc/cuda").glob("*.h")), HERE / "platform.h"]
    command = shlex.split(f"{os.environ.get('CXX', 'c++')} {FLAGS} {os.environ.get('EMULATION_FLAGS', '')}")
    digest = hashlib.sha256(repr([command, *map(Path.read_bytes, sources + headers)]).encode()).hexdigest()
    path = ROOT / "build" / "cuda_emulation" / f"{digest[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            subprocess.run([*command, "-include", headers[-1], "-xc++", *sources, "-o", partial], check=True)
            partial.rename(path)
    return ctypes.CDLL(str(path))


def configure(*, reverse=False, tensor_cores=True):
    """`reverse` turns the order of blocks and threads round."""
    library().configure(reverse, tensor_cores)


def emulate(monkeypatch):
    """Make the "cuda" backend take CPU tensors."""
    configure()
    unsuited = backends._unsuited
    monkeypatch.setattr(
        backends, "_unsuited", lambda name, lead: unsuited("cpu" if name == "cuda" else name, lead)
    )
    monkeypatch.setattr(native, "cuda_library", library)
    monkeypatch.setattr(native, "current_stream", lambda: (0, 0))
    monkeypatch.setattr(native, "multiprocessors", lambda device: 1)  # so that small inputs fill it
