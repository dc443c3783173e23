"""Facts about element types, checked against PyTorch."""

import itertools
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fusewright.ir import dtypes

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

ALL = sorted(dtypes.KERNEL_DTYPES, key=str)
FLOATS = sorted(dtypes.FLOATS, key=str)
INTEGERS = sorted(dtypes.INTEGERS, key=str)


def assert_converts_like_pytorch(value, source, targets):
    for dtype in targets:
        expected = torch.tensor(value, dtype=source).to(dtype).item()
        # The text tells apart the signs of zero and `1`, `1.0` and `True`, and matches NaN.
        assert repr(dtypes.convert(value, dtype)) == repr(expected), dtype


@seeded
@given(st.floats() | st.floats(width=32) | st.floats(-7e4, 7e4) | st.floats(-1e-4, 1e-4))
@example(65519.99)
@example(65520.0)
@example(2.0**-25)
@example(-(2.0**-150))
@example(1 + 2.0**-8 + 2.0**-40)
@example(3.4028235677973366e38)
@example(1.7976931348623157e308)
def test_floats_round_as_in_pytorch(value):
    assert_converts_like_pytorch(value, torch.float64, [*FLOATS, torch.bool])


@seeded
@given(st.integers(-(2**63), 2**63 - 1) | st.integers(-70000, 70000))
@example(2**60 + 2**36 + 1)  # Just above a tie in float32, and exactly on it after float64.
@example(-(2**60 + 2**36 + 1))
def test_integers_wrap_and_round_as_in_pytorch(value):
    assert_converts_like_pytorch(value, torch.int64, ALL)


@pytest.mark.parametrize("value", [False, True])
def test_booleans_convert_as_in_pytorch(value):
    assert_converts_like_pytorch(value, torch.bool, ALL)


@seeded
@given(st.data(), st.sampled_from(INTEGERS))
def test_floats_in_range_truncate_as_in_pytorch(data, dtype):
    limits = torch.iinfo(dtype)
    value = data.draw(st.floats(float(limits.min), float(limits.max), exclude_max=True))
    assert_converts_like_pytorch(value, torch.float64, [dtype])


@pytest.mark.parametrize("dtype", sorted(dtypes.HALVES, key=str), ids=str)
def test_ties_between_neighbouring_halves_round_to_even(dtype):
    bits = torch.arange(0, 2**15 - 2**11, 7, dtype=torch.int16)
    ties = (bits.view(dtype).double() + (bits + 1).view(dtype).double()) / 2
    assert [dtypes.convert(tie, dtype) for tie in ties.tolist()] == ties.to(dtype).tolist()


def hardest_values(dtype):
    """The values of `dtype` that need all of its range or all of its precision."""
    if dtype is torch.bool:
        return [False, True]
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        return [limits.min, limits.max, limits.tiny * limits.eps, 1 + limits.eps, math.inf]
    return [torch.iinfo(dtype).min, torch.iinfo(dtype).max]


@pytest.mark.parametrize(("wide", "narrow"), list(itertools.product(ALL, ALL)), ids=str)
def test_holds_exactly_when_no_value_changes(wide, narrow):
    values = hardest_values(narrow)
    converted = torch.tensor(values, dtype=narrow).to(wide).tolist()
    assert dtypes.holds(wide, narrow) == (converted == values)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_lowest_and_highest_enclose_every_value(dtype):
    ends = [dtypes.lowest(dtype), dtypes.highest(dtype)]
    assert torch.tensor(ends, dtype=dtype).tolist() == ends
    assert all(ends[0] <= value <= ends[1] for value in hardest_values(dtype))
