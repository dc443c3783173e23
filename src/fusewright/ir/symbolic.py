"""Symbolic integers: polynomials over symbols, floor divisions, minima and maxima.

Every expression is kept in one normal form, so `==` is structural and cheap. There is no
modulo atom: `x % d` is `x - d * (x // d)`, which lets plain polynomial arithmetic cancel an
index that one reshape took apart and the next one put back together.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TypeAlias

from fusewright.ir.interning import Interned

Int: TypeAlias = "int | Sym"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"
Bounds: TypeAlias = tuple[float, float]


class Sym:
    """A polynomial that is not a constant. Constants are plain `int`s."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def __add__(self, other: Int) -> Int:
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Int) -> Int:
        if isinstance(other, int):
            return _normalise({monomial: c * other for monomial, c in self.terms.items()})
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=str))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _normalise(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return _floor_divide(other, self)

    def __mod__(self, other: Int) -> Int:
        return self - other * (self // other)

    def __rmod__(self, other: Int) -> Int:
        return other - self * (other // self)

    def __eq__(self, other: object) -> bool:
        return type(other) is Sym and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} depends on run-time sizes")

    def __repr__(self) -> str:
        """Python source for the value, the same in every process."""
        return self._text

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    @cached_property
    def _text(self) -> str:
        pieces = []
        for monomial, c in ordered_terms(self):
            factors = [str(abs(c))] if abs(c) != 1 or not monomial else []
            pieces.append(("- " if c < 0 else "+ ") + "*".join(factors + list(map(str, monomial))))
        return " ".join(pieces).removeprefix("+ ")

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for monomial in self.terms for atom in monomial))

    @cached_property
    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for monomial, c in self.terms.items():
            term: Bounds = (c, c)
            for atom in monomial:
                term = _multiply_bounds(term, atom.bounds)
            low, high = low + term[0], high + term[1]
        for scale, divisor, rest in _remainders(self):
            part = _multiply_bounds(bounds(scale), (0, bounds(divisor)[1] - 1))
            low, high = max(low, part[0] + bounds(rest)[0]), min(high, part[1] + bounds(rest)[1])
        return low, high


class Atom(Sym, metaclass=Interned):
    """A factor that the polynomial treats as opaque."""

    __hash__ = object.__hash__

    def __init__(self, text: str) -> None:
        super().__init__({(self,): 1})
        self._text = text

    def __eq__(self, other: object) -> bool:
        return self is other


class Symbol(Atom):
    """A named integer in `low..high`. `hint` is a typical value, used only to weigh choices."""

    def __init__(self, name: str, low: float, high: float, hint: int) -> None:
        if not (name.isidentifier() and name.isascii()):
            raise ValueError(f"a symbol's name must be an ASCII identifier, got {name!r}")
        super().__init__(name)
        self.name = name
        self.hint = hint
        self.bounds = (low, high)
        self.symbols = frozenset((self,))


class Axis(Symbol):
    """An index that runs over `range(extent)`."""

    def __init__(self, name: str, extent: Int) -> None:
        super().__init__(name, 0, max(bounds(extent)[1] - 1, 0), 0)
        self.extent = extent


class Compound(Atom):
    """An atom made of two expressions."""

    def __init__(self, text: str, left: Int, right: Int) -> None:
        super().__init__(text)
        self.left = left
        self.right = right
        self.symbols = symbols(left) | symbols(right)

    def rebuild(self, left: Int, right: Int) -> Int:
        raise NotImplementedError


class FloorDiv(Compound):
    def __init__(self, left: Int, right: Int) -> None:
        super().__init__(f"({_grouped(left)} // {_grouped(right)})", left, right)
        (low, high), (least, most) = bounds(left), bounds(right)
        if least < 0:
            self.bounds = (-max(-low, high), max(-low, high))
        else:
            least = max(least, 1)
            self.bounds = (
                _floor_bound(low, most if low >= 0 else least),
                _floor_bound(high, least if high >= 0 else most),
            )

    def rebuild(self, left: Int, right: Int) -> Int:
        return _floor_divide(left, right)


class Min(Compound):
    def __init__(self, left: Int, right: Int) -> None:
        super().__init__(f"min({left}, {right})", left, right)
        a, b = bounds(left), bounds(right)
        self.bounds = (min(a[0], b[0]), min(a[1], b[1]))

    def rebuild(self, left: Int, right: Int) -> Int:
        return minimum(left, right)


class Max(Compound):
    def __init__(self, left: Int, right: Int) -> None:
        super().__init__(f"max({left}, {right})", left, right)
        a, b = bounds(left), bounds(right)
        self.bounds = (max(a[0], b[0]), max(a[1], b[1]))

    def rebuild(self, left: Int, right: Int) -> Int:
        return maximum(left, right)


def symbol(name: str, low: float = 0, high: float = math.inf, hint: int = 64) -> Symbol:
    return Symbol(name, low, high, hint)


def terms_of(value: Int) -> Terms:
    if isinstance(value, int):
        return {(): value} if value else {}
    return value.terms


def ordered_terms(value: Int) -> list[tuple[Monomial, int]]:
    """The terms in an order that is the same in every process, the constant last."""
    return sorted(terms_of(value).items(), key=lambda term: (not term[0], list(map(str, term[0]))))


def symbols(value: Int) -> frozenset[Symbol]:
    return frozenset() if isinstance(value, int) else value.symbols


def axes_of(value: Int) -> frozenset[Axis]:
    return frozenset(s for s in symbols(value) if isinstance(s, Axis))


def compounds(value: Int) -> Iterator[Compound]:
    """Every division, minimum and maximum in `value`, innermost first."""
    for monomial, _ in ordered_terms(value):
        for atom in monomial:
            if isinstance(atom, Compound):
                yield from compounds(atom.left)
                yield from compounds(atom.right)
                yield atom


def bounds(value: Int) -> Bounds:
    return (value, value) if isinstance(value, int) else value.bounds


def total(values: Iterable[Int]) -> Int:
    terms: Terms = {}
    for value in values:
        for monomial, c in terms_of(value).items():
            terms[monomial] = terms.get(monomial, 0) + c
    return _normalise(terms)


def product(values: Iterable[Int]) -> Int:
    result: Int = 1
    for value in values:
        result = result * value
    return result


def extent_of(axes: Iterable[Axis]) -> Int:
    """How many points the axes span together."""
    return product(axis.extent for axis in axes)


def dot(left: Iterable[Int], right: Iterable[Int]) -> Int:
    return total(a * b for a, b in zip(left, right, strict=True))


def ceil_divide(value: Int, divisor: Int) -> Int:
    """The quotient rounded up. The divisor must be positive."""
    return (value + divisor - 1) // divisor


def minimum(a: Int, b: Int) -> Int:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else Min(*sorted((a, b), key=str))


def maximum(a: Int, b: Int) -> Int:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else Max(*sorted((a, b), key=str))


def known_divisor(value: Int) -> int:
    """The largest constant known to divide `value`; 0 if it is zero."""
    return math.gcd(*terms_of(value).values())


def coefficient(value: Int, variable: Symbol) -> Int | None:
    """The factor of `variable` in `value`, or None if `value` is not linear in it."""
    terms: Terms = {}
    for monomial, c in terms_of(value).items():
        others = [atom for atom in monomial if variable not in atom.symbols]
        if len(others) == len(monomial):
            continue
        if len(others) != len(monomial) - 1 or variable not in monomial:
            return None
        terms[tuple(others)] = c
    return _normalise(terms)


def substitute(value: Int, replacements: Mapping[Symbol, Int]) -> Int:
    """Replace symbols all at once, and simplify."""
    if isinstance(value, int) or not any(s in replacements for s in value.symbols):
        return value
    if isinstance(value, Symbol):
        return replacements[value]
    if isinstance(value, Compound):
        return value.rebuild(
            substitute(value.left, replacements), substitute(value.right, replacements)
        )
    return total(
        product(substitute(atom, replacements) for atom in monomial) * c
        for monomial, c in value.terms.items()
    )


def evaluate(value: Int, values: Mapping[Symbol, int]) -> int:
    result = substitute(value, values)
    if not isinstance(result, int):
        raise KeyError(f"no value for {', '.join(sorted(map(str, result.symbols)))}")
    return result


def hint(value: Int) -> int:
    """A typical value. Sizes count as at least 2, so that strides keep their order."""
    if isinstance(value, int):
        return value
    return evaluate(value, {s: 0 if isinstance(s, Axis) else max(s.hint, 2) for s in value.symbols})


def at_most(a: Int, b: Int) -> bool:
    """True only if `a <= b` for every value of the symbols."""
    return _nonnegative(b - a)


def exact_quotient(value: Int, divisor: Int) -> Int | None:
    """`value / divisor` if the one polynomial divides the other, else None."""
    if divisor == 0:
        return None
    leading, scale = max(terms_of(divisor).items(), key=_graded)
    quotient: Int = 0
    while value != 0:
        monomial, c = max(terms_of(value).items(), key=_graded)
        rest = _without(monomial, leading)
        if rest is None or c % scale:
            return None
        step = _normalise({rest: c // scale})
        quotient, value = quotient + step, value - step * divisor
    return quotient


def _normalise(terms: Terms) -> Int:
    if 0 in terms.values():
        terms = {monomial: c for monomial, c in terms.items() if c}
    if not terms:
        return 0
    if len(terms) == 1:
        ((monomial, c),) = terms.items()
        if not monomial:
            return c
        if c == 1 and len(monomial) == 1:
            return monomial[0]
    return Sym(terms)


def _graded(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [str(atom) for atom in reversed(term[0])]


def _grouped(value: Int) -> str:
    return str(value) if isinstance(value, int | Atom) else f"({value})"


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _multiply_bounds(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor_bound(value: float, divisor: float) -> float:
    if math.isinf(value):
        return value
    return (0 if value >= 0 else -1) if math.isinf(divisor) else value // max(divisor, 1)


def _remainders(value: Sym) -> Iterator[tuple[Int, Int, Int]]:
    """Ways to read `value` as `scale * (x % divisor) + rest` with a shorter `rest`."""
    for atom in {atom for monomial in value.terms for atom in monomial}:
        if isinstance(atom, FloorDiv) and bounds(atom.right)[0] >= 0:
            factor = total(
                _normalise({rest: -c})
                for monomial, c in value.terms.items()
                if (rest := _without(monomial, (atom,))) is not None
            )
            scale = exact_quotient(factor, atom.right)
            if scale is not None:
                remaining = value - scale * (atom.left - atom.right * atom)
                if len(terms_of(remaining)) < len(value.terms) - 1:
                    yield scale, atom.right, remaining


@lru_cache(maxsize=1 << 14)
def _nonnegative(value: Int) -> bool:
    if isinstance(value, int):
        return value >= 0
    low, high = value.bounds
    if low >= 0 or high < 0:
        return low >= 0
    # Interval bounds lose the fact that an axis is below its own extent, so replace one axis by the
    # end of its range where the value is smallest.
    for axis in sorted(axes_of(value), key=str):
        slope = coefficient(value, axis)
        if slope is not None and bounds(slope)[1] <= 0:
            return _nonnegative(substitute(value, {axis: axis.extent - 1}))
    for monomial, c in ordered_terms(value):
        if len(monomial) == 1 and isinstance(atom := monomial[0], Min | Max):
            sides = (_nonnegative(value + c * (side - atom)) for side in (atom.left, atom.right))
            return any(sides) if (c < 0) == isinstance(atom, Min) else all(sides)
    # Counting sizes from their lower bounds shows that `a*b - b` is not negative.
    shifts = {
        s: symbol(s.name, 0, s.bounds[1] - s.bounds[0]) + int(s.bounds[0])
        for s in value.symbols
        if s.bounds[0] > 0
    }
    return bool(shifts) and bounds(substitute(value, shifts))[0] >= 0


def _by_index(value: Int) -> dict[Monomial, Int]:
    """Group terms by their factors that vary with an axis; the values hold sizes only."""
    groups: dict[Monomial, Terms] = {}
    for monomial, c in terms_of(value).items():
        varying = tuple(atom for atom in monomial if axes_of(atom))
        groups.setdefault(varying, {})[tuple(a for a in monomial if a not in varying)] = c
    return {varying: _normalise(terms) for varying, terms in groups.items()}


def _split_multiples(value: Int, divisor: Int) -> tuple[Int, Int]:
    """`(quotient, rest)` with `value == quotient * divisor + rest`."""
    if isinstance(divisor, int):
        whole = {m: c // divisor for m, c in terms_of(value).items() if not m or c % divisor == 0}
        quotient = _normalise(whole)
    else:
        if len(divisor.terms) == 1:
            pieces = [_normalise({m: c}) for m, c in terms_of(value).items()]
        else:
            pieces = [product(varying) * size for varying, size in _by_index(value).items()]
        quotient = total(q for p in pieces if (q := exact_quotient(p, divisor)) is not None)
    return quotient, value - quotient * divisor


def _within(value: Int, limit: Int) -> bool:
    return value == 0 or (_nonnegative(value) and _nonnegative(limit - 1 - value))


def _common_factors(value: Int, divisor: Int) -> list[Int]:
    whole = known_divisor(divisor)
    found = {math.gcd(c, whole): None for m, c in terms_of(value).items() if m}
    factors: list[Int] = [factor for factor in sorted(found, reverse=True) if factor > 1]
    if isinstance(divisor, int):
        return factors
    strides = [s for s in _by_index(value).values() if isinstance(s, Sym) and s.bounds[0] >= 0]
    dividing = (s for s in strides if s != divisor and exact_quotient(divisor, s) is not None)
    return [*sorted(dividing, key=str), *factors]


@lru_cache(maxsize=1 << 14)
def _floor_divide(value: Int, divisor: Int) -> Int:
    if divisor == 0:
        return 0  # Only the indices of an empty tensor divide by zero, and nothing reads them.
    if isinstance(divisor, int):
        if isinstance(value, int):
            return value // divisor
        if divisor < 0:
            return _floor_divide(-value, -divisor)
    quotient, rest = _split_multiples(value, divisor)
    if _within(rest, divisor):
        return quotient
    if bounds(divisor)[0] >= 0:
        # (g*q + r) // (g*d) == q // d when 0 <= r < g.
        for factor in _common_factors(rest, divisor):
            coarse, fine = _split_multiples(rest, factor)
            smaller = exact_quotient(divisor, factor)
            if smaller is not None and _within(fine, factor):
                return quotient + _floor_divide(coarse, smaller)
        if isinstance(rest, FloorDiv) and bounds(rest.right)[0] >= 0:
            return quotient + _floor_divide(rest.left, rest.right * divisor)
    low, high = (whole := FloorDiv(rest, divisor)).bounds
    return quotient + (int(low) if low == high and isinstance(divisor, int) else whole)
