"""The rules that keep the repository in order."""

import pytest

from tests import skips

pytest_plugins = ["pytester"]


def test_training_has_at_most_ten_loose_files(pytestconfig):
    assert len(list((pytestconfig.rootpath / "training").glob("*.py"))) <= 10


@pytest.mark.parametrize(("flags", "failed"), [([], 0), (["--strict-skips"], 1)])
def test_only_excused_skips_pass_when_strict(pytester, flags, failed):
    pytester.makepyfile(
        test_module="import pytest; pytest.importorskip('no_such_package')",
        test_functions="""
            import pytest
            def test_excused(): pytest.skip("needs a GPU")
            def test_unexcused(): pytest.skip("needs a compiler")
        """,
    )
    result = pytester.runpytest_inprocess("--continue-on-collection-errors", *flags, plugins=[skips])
    result.assert_outcomes(skipped=3 - 2 * failed, failed=failed, errors=failed)
