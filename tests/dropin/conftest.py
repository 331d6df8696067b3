import sys

import pytest

import fastcrop
from fastcrop.dropin.extensions import EXTENSIONS

SHARED_NAMES = {*EXTENSIONS, "mamba_ssm", "vmamba", "csm_triton", "csms6s", "fork"}


def forget_projects():
    names = [name for name in sys.modules if name.partition(".")[0] in SHARED_NAMES]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder on the path, with no project imported yet. Imports and `install` are undone afterwards."""
    earlier = forget_projects()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    forget_projects()
    sys.modules.update(earlier)


@pytest.fixture
def installed(project):
    fastcrop.dropin.install()
    return project
