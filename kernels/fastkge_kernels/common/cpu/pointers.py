"""Tensors inside a kernel: pointers that read and write a number or a vector.

    row = table + 3 * width           # a pointer moves by elements
    for at in lanes(width):           # vectors, the last of them cut short
        row[at] *= row[0]             # a cut vector reads as zeros past its end, and writes nothing there
    row[whole(16)] = full(0)          # a vector that is known to fit

bf16 and bool memory reads as float32. A tensor that is None or empty is a false pointer.
"""

import ctypes
import operator
from typing import Any, NamedTuple

import llvmlite.binding
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastkge_kernels.common.cpu.target import CHECK_BOUNDS, LANES
from fastkge_kernels.common.cpu.vectors import (
    F32,
    FLAGS,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    call,
    constant,
    repeat,
    widened,
)

Pointer = Any
ADDRESS = I8.as_pointer()
# The address, and with bounds checks the first and the end of the tensor.
_POINTER = ir.LiteralStructType([ADDRESS] * (3 if CHECK_BOUNDS else 1))

FAULT = (ctypes.c_int64 * (1 + LANES))()
"""With bounds checks, a stray access sets the first word, and goes to the others."""
llvmlite.binding.add_symbol("fastkge_fault", ctypes.addressof(FAULT))


class _Element(NamedTuple):
    stored: ir.Type
    read_as: types.Type


_ELEMENTS = {
    torch.float32: _Element(F32, types.float32),
    torch.bfloat16: _Element(I16, types.float32),
    torch.bool: _Element(I8, types.float32),
    torch.float64: _Element(ir.DoubleType(), types.float64),
    torch.int32: _Element(I32, types.int32),
    torch.int64: _Element(I64, types.int64),
}


class PointerType(types.Type):
    def __init__(self, element: torch.dtype) -> None:
        super().__init__(f"{str(element).removeprefix('torch.')}*")
        self.element = element


class _SpanType(types.Type):
    """The index of a vector: its offset, and how many of its lanes exist."""


_CUT, _WHOLE = _SpanType("cut"), _SpanType("whole")
_SPAN = ir.LiteralStructType([I64, I64])


class _LanesType(types.SimpleIteratorType):
    pass


_LANES = _LanesType("lanes", _CUT)
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _POINTER))
register_model(_SpanType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _SPAN))
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _SPAN.as_pointer()))


def make_pointer(builder: ir.IRBuilder, first: ir.Value, size: ir.Value) -> ir.Value:
    """A pointer to `size` bytes."""
    fields = [first, first, builder.gep(first, [size])]
    return cgutils.make_anonymous_struct(builder, fields[: len(_POINTER)])


def moved(builder: ir.IRBuilder, pointer: ir.Value, kind: PointerType, offset: ir.Value) -> ir.Value:
    typed = builder.bitcast(builder.extract_value(pointer, 0), _ELEMENTS[kind.element].stored.as_pointer())
    return builder.insert_value(pointer, builder.bitcast(builder.gep(typed, [offset]), ADDRESS), 0)


def _outlined(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[Any], body: Any) -> ir.Value:
    """Call a function of this module, which `body(builder, *arguments)` writes the first time."""
    if name not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(result, [x.type for x in arguments]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        body(ir.IRBuilder(function.append_basic_block()), *function.args)
    return builder.call(builder.module.globals[name], arguments)


def _check(builder: ir.IRBuilder, pointer: ir.Value, size: ir.Value) -> None:
    address, first, end = (builder.extract_value(pointer, field) for field in range(3))
    fault = ir.GlobalVariable(builder.module, I8, "fastkge_fault")
    before = builder.icmp_unsigned("<", address, first)
    with builder.if_then(builder.or_(before, builder.icmp_unsigned(">", builder.gep(address, [size]), end))):
        builder.store(I8(1), fault)
        builder.ret(builder.gep(fault, [I64(8)]))
    builder.ret(address)


def _address(builder: ir.IRBuilder, pointer: ir.Value, kind: PointerType, count: Any, held: ir.Type) -> Any:
    address = builder.extract_value(pointer, 0)
    if CHECK_BOUNDS:
        size = builder.mul(count, I64(kind.element.itemsize))
        address = _outlined(builder, "check_bounds", ADDRESS, [pointer, size], _check)
    return builder.bitcast(address, held.as_pointer())


def _stored(kind: PointerType, lanes: int | None) -> ir.Type:
    element = _ELEMENTS[kind.element].stored
    return ir.VectorType(element, lanes) if lanes else element


def _alike(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _decode(builder: ir.IRBuilder, kind: PointerType, value: ir.Value) -> ir.Value:
    floats, words = _alike(value, F32), _alike(value, I32)
    if kind.element == torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), floats)
    return builder.uitofp(value, floats) if kind.element == torch.bool else value


def _encode(builder: ir.IRBuilder, kind: PointerType, value: ir.Value) -> ir.Value:
    if kind.element == torch.bool:
        return builder.zext(builder.fcmp_ordered("!=", value, value.type(0.0)), _alike(value, I8))
    if kind.element != torch.bfloat16:
        return value
    words = _alike(value, I32)
    bits = builder.bitcast(value, words)
    half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))  # ties to even
    bits = builder.select(builder.fcmp_unordered("uno", value, value), words(-1), builder.add(bits, half))
    return builder.trunc(builder.lshr(bits, words(16)), _alike(value, I16))


def read(builder: ir.IRBuilder, pointer: ir.Value, kind: PointerType, lanes: int | None = None) -> ir.Value:
    """One number, or a vector of `lanes`."""
    address = _address(builder, pointer, kind, I64(lanes or 1), _stored(kind, lanes))
    return _decode(builder, kind, builder.load(address, align=kind.element.itemsize))


def write(builder: ir.IRBuilder, pointer: ir.Value, kind: PointerType, value: ir.Value) -> None:
    value = _encode(builder, kind, value)
    count = I64(getattr(value.type, "count", 1))
    builder.store(value, _address(builder, pointer, kind, count, value.type), align=kind.element.itemsize)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", constant(I32, range(LANES)), repeat(builder, builder.trunc(count, I32)))


def _masked(builder: ir.IRBuilder, pointer: ir.Value, kind: PointerType, count: Any, *value: Any) -> Any:
    """Read the first `count` lanes, or write those of `value`."""
    held = _stored(kind, LANES)
    name = f"llvm.masked.{'store' if value else 'load'}.v{LANES}{held.element.intrinsic_name}.p0"
    result = ir.VoidType() if value else held

    def access(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, *value: ir.Value) -> ir.Value:
        place = address, I32(kind.element.itemsize), _first_lanes(builder, count)
        return call(builder, name, result, *((*value, *place) if value else (*place, held(None))))

    def outlined(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        found = access(builder, *arguments)
        builder.ret_void() if value else builder.ret(found)

    arguments = [_address(builder, pointer, kind, count, held), count, *value]
    if kind.element.itemsize == 4:
        return access(builder, *arguments)
    # AVX2 masks only 32-bit lanes. Narrower ones take a branch each, which is too much code to repeat.
    return _outlined(builder, name.replace("llvm.", ""), result, arguments, outlined)


def _is_whole(builder: ir.IRBuilder, span: ir.Value) -> Any:
    return builder.if_else(builder.icmp_signed(">=", builder.extract_value(span, 1), I64(LANES)), likely=True)


def _value_type(pointer: Any, index: Any) -> Any:
    if not isinstance(pointer, PointerType):
        return None
    return FLOATS if isinstance(index, _SpanType) else _ELEMENTS[pointer.element].read_as


def _indexed(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    kind, index = signature.args[:2]
    if isinstance(index, _SpanType):
        return moved(builder, values[0], kind, builder.extract_value(values[1], 0))
    return moved(builder, values[0], kind, context.cast(builder, values[1], index, types.int64))


@lower_builtin(operator.getitem, PointerType, types.Any)
def _get(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    (kind, index), pointer = signature.args, _indexed(context, builder, signature, values)
    if index != _CUT:
        return read(builder, pointer, kind, LANES if index == _WHOLE else None)
    result = cgutils.alloca_once(builder, FLOATS.llvm)
    with _is_whole(builder, values[1]) as (fits, cut):
        with fits:
            builder.store(read(builder, pointer, kind, LANES), result)
        with cut:
            count = builder.extract_value(values[1], 1)
            builder.store(_decode(builder, kind, _masked(builder, pointer, kind, count)), result)
    return builder.load(result)


@lower_builtin(operator.setitem, PointerType, types.Any, types.Any)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    (kind, index, given), pointer = signature.args, _indexed(context, builder, signature, values)
    if not isinstance(index, _SpanType):
        return write(
            builder, pointer, kind, context.cast(builder, values[2], given, _value_type(kind, index))
        )
    value = widened(context, builder, values[2], given, FLOATS)
    if index == _WHOLE:
        return write(builder, pointer, kind, value)
    with _is_whole(builder, values[1]) as (fits, cut):
        with fits:
            write(builder, pointer, kind, value)
        with cut:
            _masked(
                builder, pointer, kind, builder.extract_value(values[1], 1), _encode(builder, kind, value)
            )
    return None


type_callable(operator.getitem)(lambda _: _value_type)
type_callable(operator.setitem)(lambda _: lambda at, index, value: _value_type(at, index) and types.none)
type_callable(bool)(lambda _: lambda pointer: types.boolean if isinstance(pointer, PointerType) else None)
lower_builtin(bool, PointerType)(lambda _, b, __, x: cgutils.is_not_null(b, b.extract_value(x[0], 0)))
for _plus in (operator.add, operator.iadd):
    type_callable(_plus)(lambda _: lambda pointer, by: pointer if isinstance(pointer, PointerType) else None)
    lower_builtin(_plus, PointerType, types.Any)(_indexed)


@intrinsic
def whole(typing: Any, offset: Any) -> Any:
    """The index of a vector at `offset` that is known to fit."""
    return _WHOLE(types.int64), lambda _, b, __, x: cgutils.make_anonymous_struct(b, [x[0], I64(LANES)])


@intrinsic
def cut(typing: Any, offset: Any, count: Any) -> Any:
    """The index of a vector at `offset`, of which `count` lanes exist. The count is at least 1."""
    return _CUT(types.int64, types.int64), lambda _, b, __, x: cgutils.make_anonymous_struct(b, x)


@intrinsic
def present(typing: Any, span: Any) -> Any:
    """The flags of the lanes that exist."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        count = builder.extract_value(values[0], 1)
        return _first_lanes(builder, call(builder, "llvm.smin.i64", I64, count, I64(LANES)))

    return FLAGS(span), lower


@intrinsic
def lanes(typing: Any, count: Any) -> Any:
    """The indices of the vectors that cover `count` numbers."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [I64(0), values[0]]))

    return _LANES(types.int64), lower


@lower_builtin("iternext", _LanesType)
@iternext_impl(RefType.UNTRACKED)
def _next_span(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, result: Any) -> None:
    span = builder.load(values[0])
    offset, left = (builder.extract_value(span, field) for field in range(2))
    result.set_valid(builder.icmp_signed(">", left, I64(0)))
    result.yield_(span)
    after = [builder.add(offset, I64(LANES)), builder.sub(left, I64(LANES), flags=("nsw",))]
    builder.store(cgutils.make_anonymous_struct(builder, after), values[0])


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """Start to load the cache line at `pointer`, which may lie anywhere."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        address = builder.extract_value(values[0], 0)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return types.none(pointer), lower


@intrinsic(prefer_literal=True)
def stack(typing: Any, count: Any) -> Any:
    """A constant `count` of unwritten floats, which last until the function returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        with builder.goto_entry_block():
            floats = builder.alloca(ir.ArrayType(F32, count.literal_value))
        floats.align = 64
        return make_pointer(builder, builder.bitcast(floats, ADDRESS), I64(4 * count.literal_value))

    return PointerType(torch.float32)(count), lower


def _null(element: torch.dtype) -> Any:
    return intrinsic(lambda typing: (PointerType(element)(), lambda *_: _POINTER(None)))


null, no_ids = _null(torch.float32), _null(torch.int64)
"""Kernels call these for a false pointer."""
