"""Values, and the expressions that define them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from fusewright.errors import GraphError
from fusewright.ir.graph import GENERATED_CODE, Source
from fusewright.nvfuser.datatypes import TORCH_DTYPES, Category, Number, category
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.record.guard import is_defining

if TYPE_CHECKING:
    from fusewright.nvfuser.record.fusion import Fusion
    from fusewright.nvfuser.record.tensor_view import TensorView

OPS: dict[str, Callable[..., Any]] = {}
"""`fd.ops` by name. `ops` fills it; operators read it."""

_PACKAGE = str(Path(__file__).parents[1])


def user_source(origin: str = "") -> Source:
    """The innermost line that is not nvFuser's API itself."""
    frame: FrameType = sys._getframe(1)
    skipped = (_PACKAGE, *GENERATED_CODE)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno, origin, call=origin)


def refuse(problem: str, hint: str | None = None) -> NoReturn:
    raise GraphError(problem, at=user_source(), hint=hint)


def wrap_dim(dim: int, rank: int, problem: str = "Tried to access out of boundary index") -> int:
    if not -rank <= dim < rank:
        refuse(f"{problem} {dim}. Expected a dim in [{-rank}, {rank}) for {rank} axes")
    return dim % rank


class Statement:
    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return type(self).__name__


class Val(Statement):
    def __init__(self, fusion: Fusion, family: str) -> None:
        self.fusion = fusion
        self.number = fusion.register(self, family)
        self.producer: Expr | None = None
        self.readers: list[Expr] = []

    def is_symbolic(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return False

    def definition(self) -> Expr | None:
        return self.producer

    def uses(self) -> list[Expr]:
        return list(self.readers)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: object) -> Any:
        return OPS[name](*(reversed(operands) if reflected else operands))

    return apply


class Arithmetic:
    """The operators of the legacy `nvfuser` package. `/` is `div`, which truncates integers."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __neg__, __abs__, __invert__ = map(_operator, ("neg", "abs", "bitwise_not"))
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self._compare("eq", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("ne", other)

    def _compare(self, name: str, other: object) -> Any:
        if is_defining() and isinstance(other, Arithmetic | Number):
            return Comparison(name, self, other)
        return NotImplemented


class Comparison(Arithmetic):
    """`a == b` or `a != b` in a definition.

    As a bool it compares identity, as in `nvfuser_direct`. Given to an op it becomes `eq` or `ne`,
    as in the legacy package. Until then it records nothing.
    """

    def __init__(self, name: str, left: object, right: object) -> None:
        self.name = name
        self.operands = (left, right)

    def __bool__(self) -> bool:
        return (self.operands[0] is self.operands[1]) == (self.name == "eq")

    def recorded(self) -> Operand:
        result: Operand = OPS[self.name](*self.operands)
        return result


class Operand(Arithmetic, Val):
    """A tensor or a scalar: what ops take and give."""

    def __init__(self, fusion: Fusion, family: str, data_type: DataType) -> None:
        if data_type is DataType.Null:
            refuse("A value needs a data type, got DataType.Null")
        super().__init__(fusion, family)
        self.data_type = data_type

    def dtype(self) -> DataType:
        return self.data_type

    @property
    def torch_dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.data_type]

    @property
    def category(self) -> Category:
        return category(self.data_type)

    @property
    def name(self) -> str:
        """The variable that holds it in `repr(fd)`."""
        raise NotImplementedError


class Scalar(Operand):
    """A constant, an input, the size of an axis, or a function of other scalars."""

    def __init__(self, fusion: Fusion, data_type: DataType, value: Number | None = None) -> None:
        super().__init__(fusion, "scalar", data_type)
        self.value = value
        self.size_of: tuple[TensorView, int] | None = None
        """The tensor and dim whose run-time size this is."""

    @property
    def name(self) -> str:
        return f"c{self.number}"

    @property
    def integer(self) -> int | None:
        """The value, if this is an integer constant."""
        return self.value if isinstance(self.value, int) else None

    def is_symbolic(self) -> bool:
        return self.value is None

    def __str__(self) -> str:
        if self.value is not None:
            return str(self.value)
        letters = {Category.BOOL: "b", Category.INTEGER: "i", Category.COMPLEX: "c"}
        letter = letters.get(self.category, "d" if self.data_type is DataType.Double else "f")
        return f"{letter}{self.number}"


class Vector(list[Scalar]):
    """A list of sizes, with the legacy package's `size` property."""

    @property
    def size(self) -> int:
        return len(self)


class Expr(Statement):
    """One op, held as the call that `repr(fd)` prints. An absent result is None."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        results: Sequence[Val | None],
    ) -> None:
        self.name = name
        self.arguments = tuple(arguments)
        self.keywords = dict(keywords)
        self.results = tuple(results)
        self.operands = tuple(values_in([*arguments, *keywords.values()]))
        self.source = user_source(name)
        for operand in dict.fromkeys(self.operands):
            operand.readers.append(self)
        for result in self.outputs():
            result.producer = self

    def inputs(self) -> list[Val]:
        return list(self.operands)

    def outputs(self) -> list[Val]:
        return [result for result in self.results if result is not None]

    def input(self, index: int) -> Val:
        return self.operands[wrap_dim(index, len(self.operands))]

    def output(self, index: int) -> Val:
        return self.outputs()[wrap_dim(index, len(self.outputs()))]

    def __str__(self) -> str:
        results = ", ".join(map(str, self.outputs()))
        signs = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
        if self.name in signs:
            left, right = self.arguments
            return f"{results}\n   = {left}\n   {signs[self.name]} {right};\n"
        shown = [*map(str, self.arguments), *(f"{k}={v}" for k, v in self.keywords.items())]
        return f"{results}\n   = {self.name}({', '.join(shown)});\n"


class BroadcastOp(Expr):
    pass


class ReshapeOp(Expr):
    pass


class SqueezeOp(Expr):
    pass


def values_in(items: Sequence[Any]) -> Iterator[Val]:
    """The values among `items` and the lists in it, left to right."""
    for item in items:
        if isinstance(item, Val):
            yield item
        elif isinstance(item, list | tuple):
            yield from values_in(item)
