import sys

import pytest

from fastcrop.triton_kernels.dispatch import families

pytestmark = pytest.mark.triton


def test_tuned_kernels_that_do_not_import_leave_the_portable_ones(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastcrop.triton_kernels.tuned.many_states", None)
    monkeypatch.setattr(families, "_load", families._load.__wrapped__)
    with pytest.warns(RuntimeWarning, match="portable kernels, because the tuned ones did not load"):
        assert families.tuned_family(16) is None
    assert families.tuned_family(1).__name__.endswith("one_state")
