"""Symbolic integers and layouts, checked against plain integers."""

import itertools
import math
import operator
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.ir import layout
from fusewright.ir import symbolic as sym

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

M = sym.symbol("m")
N = sym.symbol("n", low=1)
K = sym.symbol("k", low=2, high=5)
SIGNED = sym.symbol("signed", low=-7, high=4)
NEGATIVE = sym.symbol("negative", low=-math.inf, high=-1)
SIZES = (M, N, K, SIGNED, NEGATIVE)
ROW = sym.Axis("row", N)
FLAT = sym.Axis("flat", N * K)
LANE = sym.Axis("lane", 4)
TILE = sym.Axis("tile", sym.ceil_divide(N, 4))
TRIANGLE = sym.Axis("triangle", ROW + 1)
AXES = (ROW, FLAT, LANE, TILE, TRIANGLE)

RING = {"+": operator.add, "-": operator.sub, "*": operator.mul}
DIVISIONS = {"//": operator.floordiv, "%": operator.mod}
PLAIN = {**RING, **DIVISIONS, "min": min, "max": max}
SYMBOLIC = {**RING, **DIVISIONS, "min": sym.minimum, "max": sym.maximum}


def draw_assignment(rng):
    """Values for every symbol, often at the ends of its range, where rules break."""

    def pick(low, high):
        return rng.choice((low, high, rng.randint(low, high), rng.randint(low, high)))

    values = {s: pick(max(s.bounds[0], -13), min(s.bounds[1], 13)) for s in SIZES}
    values[ROW] = pick(0, values[N] - 1)
    values[FLAT] = pick(0, values[N] * values[K] - 1)
    values[LANE] = pick(0, 3)
    values[TILE] = pick(0, math.ceil(values[N] / 4) - 1)
    values[TRIANGLE] = pick(0, values[ROW])
    return values


ASSIGNMENTS = [draw_assignment(random.Random(seed)) for seed in range(24)]


def trees(leaves, operators, max_leaves):
    """Expressions as nested `(operator, left, right)`."""
    return st.recursive(
        leaves,
        lambda inner: st.tuples(st.sampled_from(list(operators)), inner, inner),
        max_leaves=max_leaves,
    )


leaves = st.sampled_from([*SIZES, *AXES]) | st.integers(-8, 12)
strides = st.sampled_from([1, 2, 4, 6, 8, -4, N, K, ("*", N, K), ("*", 4, N), ("+", N, 1)])
offsets = trees(st.tuples(st.just("*"), st.sampled_from(AXES), strides) | leaves, "++-", 3)
# Random trees seldom divide an offset by one of its strides, which is what most rules match.
indices = st.recursive(
    offsets,
    lambda inner: (
        st.tuples(st.sampled_from(["//", "//", "%", "*", "min"]), inner, strides)
        | st.tuples(st.just("+"), inner, inner)
    ),
    max_leaves=3,
)
expressions = trees(leaves, PLAIN, 7) | indices
polynomials = trees(leaves, RING, 5)


def build(tree):
    if not isinstance(tree, tuple):
        return tree
    name, left, right = tree[0], build(tree[1]), build(tree[2])
    if name in DIVISIONS and right == 0:
        return left  # `compute` raises for this tree, so no assignment is compared with it.
    return SYMBOLIC[name](left, right)


def compute(tree, values):
    if isinstance(tree, tuple):
        return PLAIN[tree[0]](compute(tree[1], values), compute(tree[2], values))
    return values.get(tree, tree)


def outcomes(*forest):
    """Each assignment under which no tree divides by zero, with the trees' plain values."""
    for values in ASSIGNMENTS:
        try:
            yield values, *[compute(tree, values) for tree in forest]
        except ZeroDivisionError:
            continue


def run_source(value, values):
    return eval(repr(value), {s.name: number for s, number in values.items()})


@seeded
@given(expressions)
def test_value_source_and_bounds_agree_with_plain_integers(tree):
    value = build(tree)
    low, high = sym.bounds(value)
    divisor = sym.known_divisor(value)
    for values, expected in outcomes(tree):
        assert sym.evaluate(value, values) == expected
        assert run_source(value, values) == expected
        assert low <= expected <= high
        assert expected % divisor == 0 if divisor else expected == 0


@seeded
@given(expressions, expressions | strides)
def test_at_most_claims_only_what_holds(left, right):
    a, b = build(left), build(right)
    below, above = sym.at_most(a, b), sym.at_most(b, a)
    for _, x, y in outcomes(left, right):
        assert x <= y or not below
        assert y <= x or not above


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (ROW, N - 1),
        (ROW * 4 + LANE, 4 * N - 1),
        (N, N * K),
        (FLAT % K, 4),
        (TRIANGLE, ROW),
        (sym.minimum(M, N), N),
        (N, sym.maximum(M, N)),
    ],
    ids=str,
)
def test_at_most_proves_what_index_arithmetic_needs(a, b):
    assert sym.at_most(a, b)
    assert not sym.at_most(b + 1, a)


@seeded
@given(expressions, polynomials, polynomials)
def test_substitute_replaces_all_symbols_at_once(tree, first, second):
    # Both replacements keep within the range of the symbol that they stand for.
    for_m, for_negative = ("max", first, 0), ("min", second, -1)
    replaced = sym.substitute(build(tree), {M: build(for_m), NEGATIVE: build(for_negative)})
    for values, m, negative in outcomes(for_m, for_negative):
        try:
            expected = compute(tree, {**values, M: m, NEGATIVE: negative})
        except ZeroDivisionError:
            continue
        assert sym.evaluate(replaced, values) == expected


def test_evaluate_names_the_symbols_without_a_value():
    with pytest.raises(KeyError, match="no value for k, n"):
        sym.evaluate(M + N * K, {M: 1})


def test_a_symbolic_value_has_no_truth():
    with pytest.raises(TypeError, match="depends on run-time sizes"):
        bool(M)


@seeded
@given(polynomials, polynomials, polynomials)
def test_equal_polynomials_have_one_form(first, second, third):
    a, b, c = build(first), build(second), build(third)
    left, right = (a + b) * c, c * b + a * c
    assert left == right
    assert hash(left) == hash(right)
    assert repr(left) == repr(right)


@seeded
@given(expressions, polynomials)
def test_exact_quotient_undoes_a_product(first, second):
    a, b = build(first), build(second)
    assert sym.exact_quotient(a * b, b) == (None if b == 0 else a)
    quotient = sym.exact_quotient(a, b)
    assert quotient is None or quotient * b == a


@seeded
@given(expressions, st.sampled_from([*SIZES, *AXES]))
def test_coefficient_leaves_a_rest_free_of_the_variable(tree, variable):
    value = build(tree)
    slope = sym.coefficient(value, variable)
    if slope is None:
        assert variable in sym.symbols(value)
    else:
        assert variable not in sym.symbols(slope) | sym.symbols(value - slope * variable)


@seeded
@given(expressions, st.sampled_from([1, 3, 4, N, K]))
def test_ceil_divide_rounds_up(tree, divisor):
    value = sym.ceil_divide(build(tree), divisor)
    for values, x, d in outcomes(tree, divisor):
        assert sym.evaluate(value, values) == -(-x // d)


shapes = st.lists(st.sampled_from([1, 2, 3, 4, N, K, 2 * K, N + 1]), max_size=4)


def axes_over(shape):
    return [0 if n == 1 else sym.Axis(f"i{dim}", n) for dim, n in enumerate(shape)]


@seeded
@given(shapes)
def test_flatten_and_unflatten_cancel_symbolically(shape):
    index = axes_over(shape)
    assert layout.unflatten(layout.flatten(index, shape), shape) == tuple(index)
    (position,) = axes_over([sym.product(shape)])
    assert layout.flatten(layout.unflatten(position, shape), shape) == position


@seeded
@given(st.data(), shapes.filter(len))
def test_a_reshape_addresses_the_same_element(data, shape):
    target = data.draw(st.permutations(shape))
    index = axes_over(shape)
    moved = layout.unflatten(layout.flatten(index, shape), target)
    rng = random.Random(0)
    for values in ASSIGNMENTS[:8]:
        sizes = [sym.evaluate(n, values) for n in shape]
        point = [rng.choice((n - 1, rng.randrange(n))) for n in sizes]
        position = 0
        for i, n in zip(point, sizes, strict=True):
            position = position * n + i
        at_point = {**values, **{a: i for a, i in zip(index, point, strict=True) if a != 0}}
        for coordinate, extent in zip(reversed(moved), reversed(target), strict=True):
            position, expected = divmod(position, sym.evaluate(extent, values))
            assert sym.evaluate(coordinate, at_point) == expected


@seeded
@given(st.data(), st.lists(st.integers(0, 4), max_size=4))
def test_dense_strides_are_those_of_pytorch(data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    strides = layout.dense_strides(shape, order)
    assert layout.dense_strides(shape) == torch.empty(shape).stride()
    assert strides == torch.empty_permuted(shape, order).stride()
    assert layout.is_dense(shape, strides)


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 6), st.integers(0, 6)), max_size=3))
def test_layout_facts_agree_with_enumerated_positions(dims):
    shape, first, second = ([dim[field] for dim in dims] for field in range(3))

    def positions(strides):
        points = itertools.product(*map(range, shape))
        return [sum(map(operator.mul, point, strides)) for point in points]

    placed = positions(first)
    assert layout.span(shape, first) == max(placed) + 1
    assert layout.is_dense(shape, first) == (sorted(placed) == list(range(len(placed))))
    assert layout.same_strides(shape, first, second) == (placed == positions(second))
