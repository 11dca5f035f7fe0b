"""One call of one operation, and how its outputs and gradients are compared with the reference's.

Each module of `tests/kernels/cases` lists three groups of cases:

    SMALL      odd little shapes: numbers, strides, opcheck and torch.compile, on every machine
    REAL       the presets' sizes: run and timed on a GPU, and their forward kernels may not spill in bf16
    SUPPORTED  the corners of what the operation accepts: they must compile and fit, and are run on a GPU
"""

import importlib
import pkgutil
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import torch

import tests.kernels.cases

FP32_TOLERANCE = 1e-4
# bf16 keeps 8 bits. A backend may err by this, or by twice what stock PyTorch does under autocast.
BF16_TOLERANCE = 1e-2
# int16 keeps 12 bits or more of a typical number, so it must do five times as well as that.
INT16_TOLERANCE = 2e-3
# An exact zero, such as the gradient of a bias before batch norm, is judged against this share of the
# largest tensor's RMS.
FLOOR = 1e-2


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable  # () -> {name: CPU tensor}; those that require grad have their gradients compared
    call: Callable  # (inputs, backend, precision) -> a tensor or a tuple of them, updated buffers included
    precisions: tuple = ("fp32", "bf16")
    traced: bool = False  # also goes through opcheck and torch.compile, which are slow
    backends: tuple = ("cpu", "torch", "triton")

    def precisions_on(self, backend):
        """int16 is the cpu backend's other way to round what bf16 rounds."""
        return (
            (*self.precisions, "int16") if backend == "cpu" and "bf16" in self.precisions else self.precisions
        )

    def __str__(self):
        return self.name


def collect(group, operations=None, backend=None):
    """The cases of one group, for the named operations or for all, and for one backend or for any."""
    names = operations or [module.name for module in pkgutil.iter_modules(tests.kernels.cases.__path__)]
    return [
        case
        for name in names
        for case in getattr(importlib.import_module(f"tests.kernels.cases.{name}"), group)
        if backend in (None, *case.backends)
    ]


def make_inputs(case, device, double=False, strided=False):
    torch.manual_seed(0)
    inputs = {}
    for name, source in case.inputs().items():
        dtype = torch.float64 if double and source.is_floating_point() else source.dtype
        tensor = source.detach().to(device, dtype)
        inputs[name] = (_with_gaps(tensor) if strided else tensor).requires_grad_(source.requires_grad)
    return inputs


def forward(call, inputs, backend, precision):
    outputs = call(inputs, backend, precision)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def backward(outputs, inputs, strided=False, draw=1):
    """The inputs' gradients, by name, for fixed random gradients of the outputs."""
    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    roots = [output for output in outputs if output.requires_grad]
    if not roots:
        return {}
    generator = torch.Generator().manual_seed(draw)
    # Rounded to bf16, so that outputs of any dtype get the same gradient.
    seeds = [torch.randn(root.shape, generator=generator).bfloat16().to(root) for root in roots]
    seeds = [_with_gaps(seed) for seed in seeds] if strided else seeds
    gradients = torch.autograd.grad(roots, list(leaves.values()), seeds)
    return {f"grad {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def run(case, backend, precision, device, double=False, strided=False, call=None, draw=1):
    """Every output and gradient, by name."""
    inputs = make_inputs(case, device, double, strided)
    outputs = forward(call or case.call, inputs, backend, precision)
    named = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    return named | backward(outputs, inputs, strided, draw)


def relative_errors(actual, expected):
    """RMS error over the expected RMS, by name. Integer tensors must be equal."""
    assert actual.keys() == expected.keys()
    scales = {name: _rms(tensor) for name, tensor in expected.items() if tensor.is_floating_point()}
    floor = FLOOR * max((scale for name, scale in scales.items() if name.startswith("grad")), default=0)
    errors = {}
    for name, want in expected.items():
        got = actual[name]
        assert got.shape == want.shape, f"{name}: shape {tuple(got.shape)}, expected {tuple(want.shape)}"
        if name not in scales:
            errors[name] = 0.0 if torch.equal(got, want) else float("inf")
            continue
        difference = torch.where(got == want, 0, got.double() - want)  # equal infinities agree
        scale = max(scales[name], floor if name.startswith("grad") else 0, 1e-30)
        errors[name] = difference.square().mean().sqrt().item() / scale if want.numel() else 0.0
    return errors


def check(case, backend, precision, device, strided=False, call=None):
    """Assert that a backend matches the float64 reference, and return its largest error."""
    expected = run(case, "reference", "fp32", device, double=True)
    with unwritten_memory_as_nan():
        errors = relative_errors(run(case, backend, precision, device, False, strided, call), expected)
    limits = dict.fromkeys(errors, INT16_TOLERANCE if precision == "int16" else FP32_TOLERANCE)
    if precision == "bf16":
        stock = _stock_bf16_errors(case, device, expected)
        limits = {name: max(BF16_TOLERANCE, 2 * error) for name, error in stock.items()}
    wrong = {
        name: f"{error:.2e} > {limits[name]:.2e}"
        for name, error in errors.items()
        if not error <= limits[name]
    }
    assert not wrong, f"{case} on {backend} in {precision}: {wrong}"
    return max(errors.values())


def _stock_bf16_errors(case, device, expected):
    """Autocast's own errors. That of a few numbers varies tenfold by chance, so it is the worst of four."""
    errors = relative_errors(run(case, "reference", "bf16", device), expected)
    few = [name for name, tensor in expected.items() if name.startswith("grad") and 0 < tensor.numel() < 3]
    for draw in (2, 3, 4) if few else ():
        exact = run(case, "reference", "fp32", device, double=True, draw=draw)
        rounded = run(case, "reference", "bf16", device, draw=draw)
        again = relative_errors(expected | {n: expected[n] + rounded[n] - exact[n] for n in few}, expected)
        errors |= {name: max(errors[name], again[name]) for name in few}
    return errors


@contextmanager
def unwritten_memory_as_nan():
    """In deterministic mode, `torch.empty` holds NaN or the largest integer."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def _with_gaps(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]


def _rms(tensor):
    return tensor.double().nan_to_num(0, 0, 0).square().mean().sqrt().item() if tensor.numel() else 0.0
