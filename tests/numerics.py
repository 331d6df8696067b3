"""Assertions on results, by name."""

from fastcrop.testing import TOLERANCE, in_float64, output_and_gradients, relative_error

__all__ = ["TOLERANCE", "assert_all_close", "in_float64", "output_and_gradients", "relative_error"]


def assert_all_close(actual, expected, tolerance):
    """Compare two dicts of tensors, naming each one that is off."""
    assert {k: v.shape for k, v in actual.items()} == {k: v.shape for k, v in expected.items()}
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
