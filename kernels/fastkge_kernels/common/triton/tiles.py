"""Tile functions that every kernel shares."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def dot(a, b, acc, BF16: tl.constexpr):
    """`acc + a @ b` on tensor cores, summed in float32; `acc` may be None."""
    if INTERPRETED:
        return _interpreted_dot(a, b, acc, BF16)
    elif BF16:
        return tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), acc)
    else:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="tf32x3")


@triton.jit
def _interpreted_dot(a, b, acc, BF16: tl.constexpr):
    """The interpreter cannot multiply bf16, and its float32 sums depend on a cell's place in the tile."""
    if BF16:
        a, b = _round_to_bf16(a), _round_to_bf16(b)
    a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
    product = tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
    return product if acc is None else acc + product


@triton.jit
def to_storage(x, pointer):
    """`x` in the dtype that `pointer` holds, rounded to nearest: the interpreter's own cast truncates."""
    if INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        x = _round_to_bf16(x)
    return x.to(pointer.dtype.element_ty)


@triton.jit
def _round_to_bf16(x):
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return bits.to(tl.float32, bitcast=True)
