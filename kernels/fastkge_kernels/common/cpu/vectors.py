"""Vectors as a Numba type, with operators that broadcast scalars. Nothing relies on an auto-vectoriser."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastkge_kernels.common.cpu.target import LANES

Vector = Any
"""In a kernel: `LANES` float32 numbers, 32-bit words or flags."""

F32, I1, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class VectorType(types.Type):
    def __init__(self, name: str, element: ir.Type, scalar: types.Type) -> None:
        super().__init__(name)
        self.llvm, self.scalar = ir.VectorType(element, LANES), scalar


FLOATS = VectorType("floats", F32, types.float32)
WORDS = VectorType("words", I32, types.uint32)
FLAGS = VectorType("flags", I1, types.boolean)
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def constant(element: ir.Type, values: Any) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def repeat(builder: ir.IRBuilder, scalar: ir.Value, count: int = LANES) -> ir.Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, count), None), scalar, I32(0))
    return builder.shuffle_vector(one, one, constant(I32, [0] * count))


def pick(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, places: Any) -> ir.Value:
    return builder.shuffle_vector(first, second, constant(I32, places))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def widened(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: Any, wanted: VectorType) -> ir.Value:
    if isinstance(kind, VectorType):
        return value
    return repeat(builder, context.cast(builder, value, kind, wanted.scalar))


def _binary(functions: list[Any], emit: dict[VectorType, Callable[..., Any]], gives: Any = None) -> None:
    def common(left: Any, right: Any) -> Any:
        vectors = {kind for kind in (left, right) if not isinstance(kind, types.Number | types.Boolean)}
        return vectors.pop() if len(vectors) == 1 and vectors <= emit.keys() else None

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind = common(*signature.args)
        operands = zip(values, signature.args, strict=True)
        return emit[kind](builder, *(widened(context, builder, *each, kind) for each in operands))

    for function in functions:
        type_callable(function)(
            lambda _: lambda left, right: (kind := common(left, right)) and (gives or kind)
        )
        for other in (VectorType, types.Number):
            lower_builtin(function, VectorType, other)(lower)
        lower_builtin(function, types.Number, VectorType)(lower)


def _float(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))


def _compare(sign: str) -> Callable[..., Any]:
    """As in Python, only `!=` holds for NaN."""
    method = ir.IRBuilder.fcmp_unordered if sign == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, a, b: method(builder, sign, a, b)


def _choose(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, b, a), b, a)


def maximum(a: Vector, b: Vector) -> Vector:
    """Lane by lane. A NaN in `a` is kept, and one in `b` is not."""


def minimum(a: Vector, b: Vector) -> Vector:
    """Lane by lane. A NaN in `a` is kept, and one in `b` is not."""


_B = ir.IRBuilder
_binary([operator.add, operator.iadd], {FLOATS: _float("fadd"), WORDS: _B.add})
_binary([operator.sub, operator.isub], {FLOATS: _float("fsub"), WORDS: _B.sub})
_binary([operator.mul, operator.imul], {FLOATS: _float("fmul"), WORDS: _B.mul})
_binary([operator.truediv], {FLOATS: _float("fdiv")})
_binary([operator.and_], {WORDS: _B.and_, FLAGS: _B.and_})
_binary([operator.or_, operator.ior], {WORDS: _B.or_, FLAGS: _B.or_})
_binary([operator.xor, operator.ixor], {WORDS: _B.xor})
_binary([operator.lshift], {WORDS: _B.shl})
_binary([operator.rshift], {WORDS: _B.lshr})
_binary([maximum], {FLOATS: _choose(">")})
_binary([minimum], {FLOATS: _choose("<")})
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _binary([getattr(operator, _name)], {FLOATS: _compare(_sign)}, FLAGS)


def _unary(takes: Any, gives: Any, emit: Callable[..., Any], function: Any = None) -> Any:
    function = function or (lambda value: None)
    type_callable(function)(lambda _: lambda value: gives if value == takes else None)
    lower_builtin(function, VectorType)(lambda context, builder, signature, values: emit(builder, values[0]))
    return function


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, value: call(builder, f"llvm.{name}.v{LANES}f32", value.type, value)


def fold(builder: ir.IRBuilder, value: ir.Value, join: Callable[..., Any]) -> ir.Value:
    """Halves are joined in a fixed order, so equal vectors give equal results wherever they stand."""
    while (half := value.type.count // 2) >= 1:
        value = join(builder, *(pick(builder, value, value, range(at, at + half)) for at in (0, half)))
    return builder.extract_element(value, I32(0))


_unary(FLOATS, FLOATS, lambda builder, value: builder.fneg(value), operator.neg)
_unary(FLOATS, FLOATS, _llvm("fabs"), abs)
_unary(FLAGS, FLAGS, lambda builder, value: builder.xor(value, constant(I1, [1] * LANES)), operator.invert)
sqrt = _unary(FLOATS, FLOATS, _llvm("sqrt"))
total = _unary(FLOATS, types.float32, lambda builder, value: fold(builder, value, _B.fadd))
largest = _unary(FLOATS, types.float32, lambda builder, value: fold(builder, value, _choose(">")))
bits_of = _unary(FLOATS, WORDS, lambda builder, value: builder.bitcast(value, WORDS.llvm))
from_bits = _unary(WORDS, FLOATS, lambda builder, value: builder.bitcast(value, FLOATS.llvm))
to_floats = _unary(WORDS, FLOATS, lambda builder, value: builder.sitofp(value, FLOATS.llvm))
bitmask = _unary(FLAGS, types.int64, lambda builder, value: builder.zext(builder.bitcast(value, I16), I64))


@intrinsic
def full(typing: Any, value: Any) -> Any:
    """A float vector with `value` in every lane."""
    return FLOATS(value), lambda context, builder, _, values: widened(
        context, builder, values[0], value, FLOATS
    )


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """The words 0, 1, 2 and so on."""
    return WORDS(), lambda *_: constant(I32, range(LANES))


@intrinsic
def where(typing: Any, flags: Any, chosen: Any, other: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        sides = zip(values[1:], (chosen, other), strict=True)
        return builder.select(values[0], *(widened(context, builder, *each, FLOATS) for each in sides))

    return FLOATS(FLAGS, chosen, other), lower


@intrinsic
def lowest_bit(typing: Any, mask: Any) -> Any:
    """The place of the lowest bit that is set in a `bitmask`."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], I1(0))


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded alike wherever it stands. The operators leave that to the compiler."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        operands = [widened(context, builder, *each, FLOATS) for each in zip(values, (a, b, c), strict=True)]
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS.llvm, *operands)

    return FLOATS(a, b, c), lower
