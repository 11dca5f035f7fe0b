"""The one way a CPU kernel is compiled, cached and run: on PyTorch's own threads.

    @kernel
    def double(part, x, count):
        for i in share(part, count):
            x[i] *= 2

    double[parts_for(len(x))](x, len(x))

Arguments are tensors, None, numbers, `Own`, `Scratch`, and named tuples of these. A kernel is compiled for
their dtypes and for nothing else, so no shape compiles anew.
"""

import ctypes
import hashlib
import logging
import struct
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.compiling import compiling
from fastkge_kernels.common.cpu.pointers import ADDRESS, FAULT, PointerType, make_pointer
from fastkge_kernels.common.cpu.target import CHECK_BOUNDS, FEATURES, LANES, SSE2
from fastkge_kernels.common.cpu.vectors import I32, I64, call

logger = logging.getLogger(__name__)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
_LEAST_WORK = 1 << 14  # numbers to pass over; less is done before another thread would wake
_FLUSH_SUBNORMALS = 0x8040  # bits of x86's control register


class Part(NamedTuple):
    """Which of a launch's equal parts a call of the kernel is. Parts may run at the same time."""

    number: int
    parts: int


class Own(NamedTuple):
    """A contiguous tensor [parts, ...], of which each part of a launch gets its own row."""

    rows: Tensor


class Scratch(NamedTuple):
    """At least `size` unwritten numbers for each part, in whole vectors. They last for the launch."""

    size: int
    dtype: torch.dtype = torch.float32


def sums_for(parts: int, size: int) -> Own:
    """Like `Scratch`, for what is read after the launch."""
    return Own(empty(parts, padded(size)))


def floats(tensor: Tensor | None) -> Any:
    """As most kernels read a tensor: contiguous, and in float32."""
    if tensor is None or (tensor.dtype == torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.float().contiguous()


def optional(tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """None is a float32 pointer. This keeps another dtype, so that one compiled variant serves."""
    return _nothing(dtype) if tensor is None else tensor.contiguous()


@cache
def _nothing(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def padded(count: int, unit: int = LANES) -> int:
    return -(-count // unit) * unit


def parts_for(tasks: int, work: int = 1) -> int:
    """How many threads should share some tasks, each of which passes over about `work` numbers."""
    return max(1, min(torch.get_num_threads(), tasks, tasks * work // _LEAST_WORK))


def helper(function: _Function) -> _Function:
    """A function that kernels call."""
    return cast(_Function, register_jitable(**_OPTIONS)(function))


def inlined(function: _Function) -> _Function:
    """A helper so short that a call would cost as much."""
    return cast(_Function, register_jitable(forceinline=True, **_OPTIONS)(function))


@inlined
def share(part: Part, count: int) -> range:
    """This part's run of `count` tasks."""
    return range(count * part.number // part.parts, count * (part.number + 1) // part.parts)


class kernel:
    """`kernel[parts](*arguments)` calls the function as `(Part, *arguments)` for each part, and waits."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.name, self._function = f"{function.__module__}.{function.__name__}", helper(function)
        self._compiled: dict[tuple[Any, ...], tuple[Any, struct.Struct]] = {}

    def __getitem__(self, parts: int) -> Callable[..., None]:
        return partial(self.launch, parts)

    def launch(self, parts: int, *arguments: Any) -> None:
        words: list[Any] = [parts, 0, 0]  # then the scratch memory, and each part's bytes of it
        kinds = _flatten(arguments, words)
        if words[2]:
            memory = empty(parts * words[2], dtype=torch.uint8)
            words[1] = memory.data_ptr()
        if kinds not in self._compiled:
            with compiling():
                layout = "".join("d" if isinstance(word, float) else "q" for word in words)
                self._compiled[kinds] = _compile(self._function, kinds), struct.Struct(layout)
        compiled, packer = self._compiled[kinds]
        if _parallel_for()(0, parts, 1, compiled.address, packer.pack(*words)):
            raise RuntimeError(f"PyTorch's threads could not run {self.name}")
        if CHECK_BOUNDS and FAULT[0]:
            FAULT[0] = 0
            raise IndexError(f"the kernel {self.name} reached outside a tensor")


def _flatten(arguments: tuple[Any, ...], words: list[Any]) -> tuple[Any, ...]:
    """Append the arguments' 64-bit words, and return their kinds."""
    kinds: list[Any] = []
    for value in arguments:
        kind = type(value)
        if kind is int or kind is bool or kind is float:
            words.append(value)
            kinds.append(float if kind is float else int)
        elif value is None:
            words += 0, 0
            kinds.append(torch.float32)
        elif kind is Scratch:
            size = padded(value.size) * value.dtype.itemsize
            words += words[2], size
            words[2] += size
            kinds.append((Scratch, value.dtype))
        elif kind is Own:
            words += value.rows.data_ptr(), value.rows.nbytes // words[0]
            kinds.append((Own, value.rows.dtype))
        elif issubclass(kind, tuple):
            kinds.append((kind, _flatten(value, words)))
        elif isinstance(value, Tensor):  # an empty one's address is 0
            words += value.data_ptr(), _extent(value) if CHECK_BOUNDS else 0
            kinds.append(value.dtype)
        else:  # a NumPy scalar
            kinds += _flatten((value.item(),), words)
    return tuple(kinds)


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, torch.dtype):
        return PointerType(kind)
    if not isinstance(kind, tuple):
        return types.float64 if kind is float else types.int64
    record, inside = kind
    if record in (Own, Scratch):
        return PointerType(inside)
    return types.BaseTuple.from_types([_numba_type(each) for each in inside], record)


def _unpacker(kinds: tuple[Any, ...]) -> Any:
    """The inverse of `_flatten`, in compiled code."""
    result = _numba_type((tuple, ((Part, (int, int)), *kinds)))

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        number, words = values
        stream = (builder.load(builder.gep(words, [I64(place)])) for place in range(1 << 16))
        parts, scratch = next(stream), builder.add(next(stream), builder.mul(number, next(stream)))

        def take(kind: Any) -> ir.Value:
            if kind in (int, float):
                return builder.bitcast(next(stream), context.get_value_type(_numba_type(kind)))
            if isinstance(kind, tuple) and kind[0] not in (Own, Scratch):
                return context.make_tuple(builder, _numba_type(kind), [take(each) for each in kind[1]])
            first, size = next(stream), next(stream)
            if isinstance(kind, tuple):
                first = builder.add(first, builder.mul(number, size) if kind[0] is Own else scratch)
            return make_pointer(builder, builder.inttoptr(first, ADDRESS), size)

        part = context.make_tuple(builder, result[0], [number, parts])
        return context.make_tuple(builder, result, [part, *map(take, kinds)])

    return intrinsic(lambda typing, number, words: (result(types.int64, words), lower))


@intrinsic
def _swap_float_mode(typing: Any, keep: Any, add: Any) -> Any:
    """Set x86's control register to `now & keep | add`, and return what it held."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        if not SSE2:
            return I32(0)
        slot = cgutils.alloca_once(builder, I32)
        call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        before = builder.load(slot)
        builder.store(builder.or_(builder.and_(before, values[0]), values[1]), slot)
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        return before

    return types.int32(types.int32, types.int32), lower


def _entry(first: int, end: int, words: Any) -> None:
    # Subnormal numbers, which Adam's idle moments decay into, take a hundred cycles each on Intel.
    mode = _swap_float_mode(-1, _FLUSH_SUBNORMALS)
    for number in range(first, end):
        BODY(*UNPACK(number, words))  # type: ignore[name-defined]  # noqa: F821
    _swap_float_mode(0, mode)


def _compile(function: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    """Load the kernel from Numba's cache, or compile it and store it there.

    Numba tells cached functions apart by name, and sees no change in another file. So each variant gets a
    copy of `_entry`, with a name that stands for everything its code depends on.
    """
    name = f"{function.__module__}.{function.__name__}"
    variant = name, kinds, _sources(), numba.config.CPU_NAME, FEATURES, CHECK_BOUNDS
    scope = globals() | {"BODY": function, "UNPACK": _unpacker(kinds)}
    entry = FunctionType(_entry.__code__, scope)
    entry.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
    signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
    with event.install_listener("numba:compile", _Announcer()):
        return numba.cfunc(signature, cache=_can_cache(), error_model="numpy", _nrt=False)(entry)


@cache
def _sources() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@cache
def _can_cache() -> bool:
    """Numba tries NUMBA_CACHE_DIR, the package's own folder, and then the user's cache folder."""
    try:
        numba.njit(cache=True)(_entry)
    except RuntimeError:
        logger.warning("no folder for compiled kernels can be written: set NUMBA_CACHE_DIR to keep them")
        return False
    return True


class _Announcer(event.Listener):
    def on_start(self, _: Any) -> None:
        _announce()

    def on_end(self, _: Any) -> None:
        pass


@cache
def _announce() -> None:
    logger.warning("compiling kernels for this CPU; later runs will find them on disk")


@cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from PyTorch's stable C interface."""
    folder = Path(torch.__file__).parent / "lib"
    library = next(path for path in folder.glob("*torch_cpu.*") if path.suffix in (".so", ".dylib", ".dll"))
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function
