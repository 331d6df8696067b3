import sys

import pytest

import fastcrop


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder on the path. What is imported from it, and `install`, are undone after the test."""
    before = set(sys.modules)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in set(sys.modules) - before:
        origin = str(getattr(getattr(sys.modules[name], "__spec__", None), "origin", ""))
        if origin == "fastcrop.dropin" or origin.startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def installed(project):
    fastcrop.dropin.install()
    return project
