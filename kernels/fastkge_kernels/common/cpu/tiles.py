"""Blocks that live in registers: tiles of products, and transpositions."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from fastkge_kernels.common.cpu.pointers import moved, read, write
from fastkge_kernels.common.cpu.target import AVX2, AVX512, LANES, VNNI
from fastkge_kernels.common.cpu.vectors import F32, I16, I32, I64, call, pick, repeat

_REGISTER = 16 if AVX512 else 8
SQUARE = 8
"""The side of what `transpose_square` moves."""


class _TileType(types.Type):
    """`rows` × `vectors` sums, each of `LANES` float32 numbers or, of `pairs`, int32 ones."""

    def __init__(self, rows: int, vectors: int, pairs: bool) -> None:
        super().__init__(f"tile{rows}x{vectors}{'i' if pairs else 'f'}")
        self.rows = rows
        self.columns = [(vector, lane) for vector in range(vectors) for lane in range(0, LANES, _REGISTER)]
        self.llvm = ir.ArrayType(ir.VectorType(I32 if pairs else F32, _REGISTER), rows * len(self.columns))


register_model(_TileType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def tile_of(rows: int, vectors: int, pairs: bool = False) -> Any:
    """A function that kernels call for a tile of zeros."""
    kind = _TileType(rows, vectors, pairs)
    return intrinsic(lambda typing: (kind(), lambda *_: kind.llvm(None)))


def _register(builder: ir.IRBuilder, value: ir.Value, element: ir.Type) -> ir.Value:
    return builder.bitcast(value, ir.VectorType(element, 32 * _REGISTER // element.width))


def _add_products(builder: ir.IRBuilder, sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    """Each 32-bit lane holds two int16 numbers: add the sum of their products."""
    if VNNI:  # no sum saturates; LLVM would split the plain form in two on Intel
        words = [_register(builder, each, I32) for each in (left, right)]
        return call(builder, "llvm.x86.avx512.vpdpwssds.512", sums.type, sums, *words)
    halves = [_register(builder, each, I16) for each in (left, right)]
    if AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, call(builder, name, sums.type, *halves))
    products = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * _REGISTER)) for each in halves))
    even, odd = (pick(builder, products, products, range(first, 2 * _REGISTER, 2)) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _two_vectors(
    builder: ir.IRBuilder, pointer: ir.Value, kind: Any, offset: int, lanes: int | None
) -> list[Any]:
    return [read(builder, moved(builder, pointer, kind, I64(offset + at)), kind, lanes) for at in (0, LANES)]


@intrinsic
def add_pairs(typing: Any, tile: Any, left: Any, right: Any) -> Any:
    """Add `a₀[r] · b₀ + a₁[r] · b₁` to row r, for the two vectors of int16 pairs at `left` and at `right`.

    Without AVX-512 the multiplier is the bottleneck, so this is Winograd's `(a₀ + b₁) · (a₁ + b₀)`. That also
    adds `a₀ · a₁` and `b₀ · b₁`, which `add_excess` sums once for each line.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        def plus(a: ir.Value, b: ir.Value) -> ir.Value:
            return builder.add(_register(builder, a, I16), _register(builder, b, I16))

        sums = values[0]
        columns = [_two_vectors(builder, values[2], right, lane, _REGISTER) for _, lane in tile.columns]
        for row in range(tile.rows):
            a0, a1 = (
                repeat(builder, each, _REGISTER) for each in _two_vectors(builder, values[1], left, row, None)
            )
            for place, (b0, b1) in enumerate(columns, row * len(columns)):
                total = builder.extract_value(sums, place)
                for pair in [(a0, b0), (a1, b1)] if AVX512 else [(plus(a0, b1), plus(a1, b0))]:
                    total = _add_products(builder, total, *pair)
                sums = builder.insert_value(sums, total, place)
        return sums

    return tile(tile, left, right), lower


@intrinsic
def add_excess(typing: Any, tile: Any, pairs: Any) -> Any:
    """Add to a tile of one row what `add_pairs` adds too much for the two vectors at `pairs`."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        sums = values[0]
        for place, (_, lane) in enumerate([] if AVX512 else tile.columns):
            both = _two_vectors(builder, values[1], pairs, lane, _REGISTER)
            excess = _add_products(builder, builder.extract_value(sums, place), *both)
            sums = builder.insert_value(sums, excess, place)
        return sums

    return tile(tile, pairs), lower


def _clamped(builder: ir.IRBuilder, index: int, count: ir.Value, step: ir.Value) -> ir.Value:
    last = builder.sub(count, I64(1))
    return builder.mul(call(builder, "llvm.smin.i64", I64, I64(index), last) if index else I64(0), step)


@intrinsic
def add_outer(
    typing: Any, tile: Any, left: Any, row_step: Any, rows: Any, right: Any, vector_step: Any, vectors: Any
) -> Any:
    """`tile[r, v] + left[r · row_step] × right[whole(v · vector_step)]`.

    Beyond `rows` and `vectors`, the last one is read again.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        sums, scalars, row_step, rows, source, vector_step, vectors = values
        columns = []
        for vector, lane in tile.columns:
            offset = builder.add(_clamped(builder, vector, vectors, vector_step), I64(lane))
            columns.append(read(builder, moved(builder, source, right, offset), right, _REGISTER))
        for row in range(tile.rows):
            scalar = read(
                builder, moved(builder, scalars, left, _clamped(builder, row, rows, row_step)), left
            )
            factor = repeat(builder, scalar, _REGISTER)
            for place, column in enumerate(columns, row * len(columns)):
                before = builder.extract_value(sums, place)
                after = call(builder, f"llvm.fmuladd.v{_REGISTER}f32", before.type, factor, column, before)
                sums = builder.insert_value(sums, after, place)
        return sums

    return tile(tile, left, types.int64, types.int64, right, types.int64, types.int64), lower


@intrinsic
def put(
    typing: Any, tile: Any, out: Any, row_step: Any, rows: Any, vector_step: Any, vectors: Any, add: Any
) -> Any:
    """Store the first `rows` × `vectors` sums at `r · row_step + v · vector_step`, or `add` them.

    int32 sums are stored as their bits.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        sums, target, row_step, rows, vector_step, vectors, add = values
        # What does not exist is written first, onto the last that does, and is a copy of it.
        places: list[ir.Value] = []
        results = []
        for row in range(tile.rows):
            for vector, lane in tile.columns:
                offset = builder.add(_clamped(builder, vector, vectors, vector_step), I64(lane))
                offset = builder.add(offset, _clamped(builder, row, rows, row_step))
                value = builder.extract_value(sums, len(places))
                places.append(moved(builder, target, out, offset))
                results.append(builder.bitcast(value, ir.VectorType(F32, _REGISTER)))
        with builder.if_else(add) as (adding, storing):
            with adding:
                added = [
                    builder.fadd(result, read(builder, place, out, _REGISTER))
                    for place, result in zip(places, results, strict=True)
                ]
                for place, result in zip(places, added, strict=True):
                    write(builder, place, out, result)
            with storing:
                for place, result in zip(places, results, strict=True):
                    write(builder, place, out, result)

    return types.none(tile, out, *[types.int64] * 4, types.boolean), lower


@intrinsic
def transpose_square(typing: Any, out: Any, out_step: Any, source: Any, source_step: Any) -> Any:
    """`out[j · out_step + i] = source[i · source_step + j]` for i and j below `SQUARE`."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        def half(row: int, column: int) -> ir.Value:
            offset = builder.add(builder.mul(I64(row), values[3]), I64(column))
            return read(builder, moved(builder, values[2], source, offset), source, 4)

        for column in (0, 4):  # a load joins the halves, so no shuffle crosses the middle of a register
            rows = [pick(builder, half(row, column), half(row + 4, column), range(8)) for row in range(4)]
            for _ in range(2):
                rows = [
                    pick(builder, rows[row], rows[row + 2], [at + high for at in (0, 8, 1, 9, 4, 12, 5, 13)])
                    for row in range(2)
                    for high in (0, 2)
                ]
            for place, row in enumerate(rows, column):
                write(builder, moved(builder, values[0], out, builder.mul(I64(place), values[1])), out, row)

    return types.none(out, types.int64, source, types.int64), lower


@intrinsic
def keep_loops_rolled(typing: Any) -> Any:
    """For the calling function, whose loops are so short that LLVM's unrolled ones take longer to enter."""
    return types.none(), lambda _, builder, *__: builder.function.attributes.add("optsize")
