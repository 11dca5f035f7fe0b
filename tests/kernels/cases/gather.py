import torch

from fastkge_kernels import gather
from tests.harness.cases import Case


def case(name, shape, count, **options):
    def inputs():
        return {
            "table": torch.randn(shape).requires_grad_(),
            "ids": (torch.rand(count) ** 3 * shape[0]).long(),
        }

    def call(x, backend, precision):
        return gather(x["table"], x["ids"], backend=backend)

    return Case(f"gather-{name}", inputs, call, ("fp32",), backends=("cpu", "torch"), **options)


SMALL = [
    case("odd", (41, 13), 70, traced=True),
    case("bias", (2500,), 150),
    case("wide", (9, 3, 400), 11),
    case("no-ids", (4, 5), 0),
]
REAL = [case("step", (14_541, 512), 3072)]
SUPPORTED = []
