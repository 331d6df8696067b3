"""Builds csrc/ with ninja into plain shared libraries, which need neither torch nor Python to link."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# One library for each instruction set; fastcrop.ops.native picks among them at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"default": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]

FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-shared", "-fvisibility=hidden", "-Wall"]
if sys.platform != "darwin":  # Apple's compiler has no OpenMP
    FLAGS.append("-fopenmp")


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        import ninja

        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("".join(map(self._ninja_rule, self.extensions)))
        program = os.path.join(ninja.BIN_DIR, "ninja") if ninja.BIN_DIR else "ninja"
        result = subprocess.run([program, "-k", "0", "-f", str(folder / "build.ninja")], check=False)
        for extension in self.extensions:
            library, target = folder / extension.name, Path(self.get_ext_fullpath(extension.name))
            target.unlink(missing_ok=True)
            if result.returncode == 0:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, target)
        if result.returncode != 0:
            if os.environ.get("FASTCROP_REQUIRE_NATIVE") == "1":
                raise CompileError("csrc/ did not build, and FASTCROP_REQUIRE_NATIVE=1")
            self.warn("csrc/ did not build: installing without the CPU backend")

    def _ninja_rule(self, extension: Extension) -> str:
        library = Path(self.build_temp, extension.name).as_posix()
        command = shlex.join([*FLAGS, *extension.extra_compile_args])
        return (
            f"builddir = {_escape(self.build_temp)}\n"
            f"rule {extension.name}\n  command = {os.environ.get('CXX', 'c++')} {command} $in -o $out\n"
            f"build {_escape(library)}: {extension.name} {' '.join(extension.sources)}"
            f" | {' '.join(extension.depends)}\n"
        )


def _escape(path: str) -> str:
    return path.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def _cpu_files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc/cpu").glob(pattern))


setup(
    ext_modules=[
        Extension(
            f"fastcrop.ops.libcpu_{name}",
            sources=_cpu_files("*.cpp"),
            depends=_cpu_files("*.h"),
            extra_compile_args=flags,
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForAnyPython},
)
