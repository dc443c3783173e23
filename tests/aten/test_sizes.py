import random

import pytest
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fusewright.aten.operands import from_front
from fusewright.aten.sizes import Sizes, formula, traced_value
from fusewright.ir import symbolic
from fusewright.ir.symbolic import evaluate, known_divisor, symbol

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a // (b * b + 1),
    lambda a, b: a % (b * b + 2),
    lambda a, b: -a % 8 + b**2,
    torch.sym_max,
    torch.sym_min,
]


def traced_sizes(*values):
    environment = ShapeEnv()
    made = []
    for position, value in enumerate(values):
        source = ConstantSource(f"n{position}")
        name = environment.create_symbol(value, source, DimDynamic.DYNAMIC)
        made.append(environment.create_symintnode(name, hint=value, source=source))
    return environment, made


@pytest.mark.parametrize("seed", range(20))
def test_converted_expressions_keep_their_values_and_add_no_guards(seed):
    rng = random.Random(seed)
    environment, traced = traced_sizes(6, 35)
    steps = [(rng.choice(OPERATIONS), rng.randrange(3 + i), 1 + i) for i in range(3)]

    def compute(a, b):
        values = [a, b, 3]
        for operation, left, right in steps:
            values.append(operation(values[left], values[right]))
        return values[-1]

    expression, sizes = compute(*traced), Sizes()
    guards = len(environment.guards)
    symbols, converted = sizes.shape(traced), sizes.of(expression)
    assert len(environment.guards) == guards
    assert not sizes.foreign
    for values in [(6, 35), (2, 2), (41, 7)]:
        assert evaluate(converted, dict(zip(symbols, values, strict=True))) == compute(*values)


def test_a_guard_on_a_remainder_becomes_a_factor():
    _, (size,) = traced_sizes(24)
    assert size % 4 == 0
    assert size % 6 == 0
    converted = Sizes().of(size)
    assert (known_divisor(converted), traced_value(converted)) == (12, 24)


def test_an_expression_outside_the_algebra_is_left_to_python():
    _, (size,) = traced_sizes(25)
    sizes = Sizes()
    converted = sizes.of(torch.sym_int(size * 0.3))
    function, _ = formula(sizes.foreign[converted])
    assert (traced_value(converted), function(25), function(101)) == (7, 7, 30)


def test_a_position_of_unknown_sign():
    position = symbol("p", -100, 100)
    assert [evaluate(from_front(position, 5), {position: p}) for p in (-5, -1, 0, 4)] == [
        0,
        4,
        0,
        4,
    ]


def test_a_quotient_that_has_one_value_in_its_range_is_that_number():
    size = symbolic.symbol("n", 2, 3)
    assert size // 2 - 1 == 0 and not isinstance(size // 3, int)
