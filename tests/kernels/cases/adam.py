import torch

from fastkge_kernels import Gradient, Moments, adam, row_adam
from tests.harness.cases import Case


def case(name, shape, count, steps=3, decay=0.1, **options):
    def inputs():
        return {
            "table": torch.randn(shape),
            "mean": 0.1 * torch.randn(shape),
            "square": 0.01 * torch.rand(shape),
            "steps": torch.tensor(float(steps)),
            # Skewed, so that some runs of one id cross from one program's places into the next's.
            "ids": (torch.rand(count) ** 5 * shape[0]).long(),
            "gradients": torch.randn(count, *shape[1:]),
            "rate": torch.tensor(0.5),
        }

    def call(inputs, backend, precision):
        table, *moments = (
            inputs[name].clone(memory_format=torch.contiguous_format) for name in ("table", *Moments._fields)
        )
        update = inputs["ids"], inputs["gradients"], inputs["rate"]
        row_adam(table, Moments(*moments), *update, weight_decay=decay, backend=backend)
        return table - inputs["table"], *moments

    return Case(f"row_adam-{name}", inputs, call, precisions=("fp32",), **options)


def whole_case(name, shape, count, dense, pieces=1, **options):
    """Every row moves. The gradient is `dense`, or rows in some `pieces`, or both."""
    by_rows = case(name, shape, count)

    def inputs():
        return by_rows.inputs() | {"dense": torch.randn(shape).bfloat16().float()}

    def call(x, backend, precision):
        weight, *moments = (
            x[name].clone(memory_format=torch.contiguous_format) for name in ("table", *Moments._fields)
        )
        given = x["dense"].bfloat16() if precision == "bf16" else x["dense"]
        gradient = Gradient(
            given if dense else None, *((x["ids"], x["gradients"].chunk(pieces)) if count else ())
        )
        rounded = torch.empty(shape, dtype=torch.bfloat16, device=weight.device)
        adam(
            [weight],
            [Moments(*moments)],
            [gradient],
            x["rate"],
            weight_decay=0.1,
            rounded=[rounded],
            backend=backend,
        )
        return weight - x["table"], *moments, rounded == weight.bfloat16()

    return Case(f"adam-{name}", inputs, call, **{"backends": ("cpu", "torch")} | options)


SMALL = [
    whole_case("dense", (37, 61), 0, dense=True),
    whole_case("three-pieces", (300, 13), 70, dense=False, pieces=3),
    whole_case("traced", (30, 13), 70, dense=True, pieces=2, traced=True, backends=("cpu",)),
    whole_case("five-pieces-wide", (9, 1100), 20, dense=True, pieces=5),
    whole_case("bias", (2500,), 150, dense=True, pieces=2),
    case("odd", (41, 13), 70, traced=True),
    case("bias", (300,), 150),
    case("wide", (9, 200), 11, steps=5000, decay=0.0),
    case("first-step-one-row", (1, 16), 1, steps=0),
]
REAL = [case("lifted", (200_000, 16), 3072)]
SUPPORTED = [case("wide", (5000, 1024), 3072), case("bias", (100_000,), 2048)]
