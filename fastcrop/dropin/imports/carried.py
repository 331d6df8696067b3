"""Finding a package that the project carries and expects to be built, such as Vim's fork of mamba_ssm.

Forks keep the original's names and change their meaning, so our stand-in must not answer for one.
"""

import os
import stat
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from itertools import islice
from pathlib import Path

from fastcrop.dropin.imports.loaders import supplied
from fastcrop.dropin.imports.report import record

_DEPTH = 3  # as in third_party/kernels/mamba/
_MOST_ENTRIES = 500  # a folder with more holds data
_MOST_FOLDERS = 2000
_FASTCROP = Path(__file__).parents[2]
_LIBRARIES = [_FASTCROP, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]


def carried_copy(name: str, importers: list[Path]) -> ModuleSpec | None:
    """The copy nearest to the importing files' folders, or to the working folder, within their project."""
    own = [folder for folder in importers if not any(map(folder.is_relative_to, _LIBRARIES))]
    starts = [*own, Path.cwd()]
    for folder in dict.fromkeys(folder for start in starts for folder in _up_to_the_root(start)):
        holders = [folder] if _holds(folder, name) else []
        if not holders and (folder in starts or _is_project(folder)):
            holders = [found for found in islice(_checkouts(folder), _MOST_FOLDERS) if _builds(found, name)]
        if len(holders) > 1:
            raise ImportError(
                f"this project has several copies of {name}, in {' and '.join(map(str, holders))}. "
                "Put the folder with the one that it needs on PYTHONPATH"
            )
        if holders:
            record("note", f"used the project's own {holders[0] / name}")
            return _spec(holders[0] / name)
    return None


def _spec(package: Path) -> ModuleSpec | None:
    """It may be imported already, say as `mamba.mamba_ssm`. A second run of `__init__` can be circular."""
    for name, module in list(sys.modules.items()):
        if name.endswith(f".{package.name}") and str(package) in getattr(module, "__path__", ()):
            spec = supplied(package.name, {"__getattr__": partial(getattr, module)})
            spec.submodule_search_locations = [str(package)]
            return spec
    return PathFinder.find_spec(package.name, [str(package.parent)])


def _up_to_the_root(start: Path) -> Iterator[Path]:
    """Stops at a repository's root, and before folders that hold unrelated code, such as home and /tmp."""
    home = Path(os.path.expanduser("~"))
    for folder in start, *start.parents:
        if home.is_relative_to(folder) or not os.path.isdir(folder) or folder.stat().st_mode & stat.S_ISVTX:
            return
        yield folder
        if os.path.exists(folder / ".git"):
            return


def _checkouts(root: Path) -> Iterator[Path]:
    """The folders under `root`, nearest first. Another project within it is listed, but not entered."""
    level = [root]
    for _ in range(_DEPTH):
        parents, level = level, []
        for parent in parents:
            for entry in _entries(parent):
                if not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                    yield Path(entry)
                    if not _is_project(Path(entry)):
                        level.append(Path(entry))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _MOST_ENTRIES + 1))
    except OSError:
        return []
    return [] if len(entries) > _MOST_ENTRIES else sorted(entries, key=lambda entry: entry.name)


def _is_project(folder: Path) -> bool:
    return _has_any(folder, ".git", "README.md", "readme.md", "README.rst", "pyvenv.cfg")


def _holds(folder: Path, name: str) -> bool:
    return _has_any(folder / name, "__init__.py")


def _builds(folder: Path, name: str) -> bool:
    return _holds(folder, name) and _has_any(folder, "setup.py", "pyproject.toml")


def _has_any(folder: Path, *names: str) -> bool:
    return any(os.path.exists(folder / name) for name in names)  # unlike Path's, never raises
