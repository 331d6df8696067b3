import sys

import pytest

import fastcrop
from tests.dropin.helpers import forget_projects


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder on the path, with no project imported yet. Imports and `install` are undone afterwards."""
    earlier = forget_projects()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    forget_projects()
    sys.modules.update(earlier)


@pytest.fixture
def installed(project):
    fastcrop.dropin.install()
    return project
