import torch

from fastkge_kernels import Moments, row_adam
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


SMALL = [
    case("odd", (41, 13), 70, traced=True),
    case("bias", (300,), 150),
    case("wide", (9, 200), 11, steps=5000, decay=0.0),
    case("first-step-one-row", (1, 16), 1, steps=0),
]
REAL = [case("lifted", (200_000, 16), 3072)]
SUPPORTED = [case("wide", (5000, 1024), 3072), case("bias", (100_000,), 2048)]
