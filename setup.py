"""Builds csrc/ with ninja into plain shared libraries, which need neither torch nor Python to link."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# One library for each instruction set; fastcrop.ops.native picks among them at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"default": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mprfchw"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma", "-mprfchw"]

FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-shared", "-fvisibility=hidden", "-Wall"]
if sys.platform != "darwin":  # Apple's compiler has no OpenMP
    FLAGS.append("-fopenmp")

CUDA_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
CUDA_ARCHITECTURES = ["60", "70", "75", "80", "90"]  # a GPU also runs code for an earlier minor version
OBJECTS = Path("build/native")  # not pip's temporary folder, so that a reinstall compiles only what changed


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        self._build("cpu", CPU_LIBRARIES, _cpu_rules)
        if os.environ.get("FASTCROP_SKIP_CUDA") != "1":
            self._build("cuda", [CUDA_LIBRARY], _cuda_rules)

    def copy_extensions_to_source(self) -> None:
        for extension in self.extensions:  # a library left from other sources would misread its arguments
            Path(self.get_ext_filename(extension.name)).unlink(missing_ok=True)
        super().copy_extensions_to_source()

    def _build(self, backend: str, libraries: list[Extension], rules: Callable[[Extension], str]) -> None:
        script = OBJECTS / f"{backend}.ninja"
        OBJECTS.mkdir(parents=True, exist_ok=True)
        try:
            script.write_text(f"builddir = {OBJECTS.as_posix()}\n" + "".join(map(rules, libraries)))
            subprocess.run([_find_ninja(), "-f", script], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            failure = f"csrc/{backend} did not build ({error})"
            if os.environ.get("FASTCROP_REQUIRE_NATIVE") == "1":
                raise CompileError(f"{failure}, and FASTCROP_REQUIRE_NATIVE=1") from error
            self.warn(f"{failure}: installing without the {backend!r} backend")
            return
        for library in libraries:
            target = Path(self.get_ext_fullpath(library.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(OBJECTS / library.name, target)


def _rule(output: str, command: str, inputs: list[str], headers: list[str]) -> str:
    return (
        f"rule {output}\n  command = {command.replace('$', '$$')} $in -o $out\n"
        f"build $builddir/{output}: {output} {' '.join(inputs)} | {' '.join(headers)}\n"
    )


def _cpu_rules(library: Extension) -> str:
    command = f"{os.environ.get('CXX', 'c++')} {shlex.join([*FLAGS, *library.extra_compile_args])}"
    return _rule(library.name, command, library.sources, library.depends)


def _cuda_rules(library: Extension) -> str:
    nvcc = _find_nvcc()
    command = shlex.join([nvcc, *CUDA_FLAGS, *_architecture_flags(nvcc)])
    objects = {f"{Path(source).stem}.o": source for source in library.sources}
    rules = [_rule(name, f"{command} -c", [source], library.depends) for name, source in objects.items()]
    linked = [f"$builddir/{name}" for name in objects]
    return "".join(rules) + _rule(library.name, f"{command} -shared -cudart=static", linked, [])


def _find_ninja() -> str:
    try:
        import ninja
    except ImportError:  # pip installs no build requirement under --no-build-isolation
        return "ninja"
    return os.path.join(ninja.BIN_DIR, "ninja")


def _find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    if nvcc := (home and shutil.which("nvcc", path=os.path.join(home, "bin"))) or shutil.which("nvcc"):
        return nvcc
    raise OSError("nvcc is neither under CUDA_HOME nor on PATH; FASTCROP_SKIP_CUDA=1 does without it")


def _architecture_flags(nvcc: str) -> list[str]:
    """Machine code for the wanted GPUs that this nvcc knows, and the newest one's PTX for later GPUs."""
    known = re.findall(r"sm_(\d+)", subprocess.check_output([nvcc, "--list-gpu-code"], text=True))
    if not known:
        raise OSError(f"{nvcc} --list-gpu-code names no GPU")
    asked = map("".join, re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", "")))
    chosen = sorted({*known} & {*asked} or {*known} & {*CUDA_ARCHITECTURES} or known, key=int)
    codes = [*((number, "sm") for number in chosen), (chosen[-1], "compute")]
    return [f"-gencode=arch=compute_{number},code={kind}_{number}" for number, kind in codes]


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def _library(name: str, folder: str, suffix: str, flags: list[str]) -> Extension:
    sources, headers = (sorted(p.as_posix() for p in Path(folder).glob(f"*{s}")) for s in (suffix, ".h"))
    return Extension(
        f"fastcrop.ops.{name}", sources, depends=headers, extra_compile_args=flags, optional=True
    )


CPU_LIBRARIES = [_library(f"libcpu_{name}", "csrc/cpu", ".cpp", f) for name, f in INSTRUCTION_SETS.items()]
CUDA_LIBRARY = _library("libgpu_cuda", "csrc/cuda", ".cu", [])

# Two folders at the top are installed inside the package. Only a checkout has links to them there.
FOLDERS = {"fastcrop.training": "training", "fastcrop.triton_kernels": "triton_kernels"}
PACKAGES = {
    ".".join([package, *file.parent.relative_to(folder).parts])
    for package, folder in {"fastcrop": "fastcrop", **FOLDERS}.items()
    for file in Path(folder).rglob("*.py")
}

setup(
    packages=sorted(PACKAGES),
    package_dir=FOLDERS,
    ext_modules=[*CPU_LIBRARIES, CUDA_LIBRARY],
    cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForAnyPython},
)
