"""The checker of what users' functions return."""

import numpy as np
import pytest

from envfactory.utils.user_outputs import check_output


@pytest.mark.parametrize("value", [[1, 0], np.float32([1, 0]), np.array([1.0, 0.0]), np.array([True, False])])
def test_real_numbers_become_a_new_array(value):
    result = check_output(value, "fn", (2,))
    np.testing.assert_array_equal(result, np.array([1.0, 0.0]), strict=True)
    assert not np.shares_memory(result, value)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (1.0, float, r"shape \(2,\).* returned shape \(\)"),
        ([[1], [2, 3]], float, r"returned \[\[1\], \[2, 3\]\]"),
        ([1j, 0], float, "dtype complex128"),
        ([0, np.inf], float, r"has inf at index \(1,\)"),
        ([1e300, 0], np.float32, r"finite in float32.* has 1e\+300"),
        ([0.5, 1], int, "must return integers"),
        ([300, 1], np.uint8, "returned 300, which does not fit uint8"),
        ([0, 1], bool, "must return booleans"),
    ],
)
def test_other_values_are_rejected(value, dtype, message):
    with pytest.raises(ValueError, match=f"^fn .*{message}|^fn {message}"):
        check_output(value, "fn", (2,), dtype)
