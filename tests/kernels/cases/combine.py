from typing import get_args

import torch

from fastkge_kernels import DropoutMask, Form, combine
from tests.harness.cases import Case


def case(name, form, batch, width, dropout=False, penalised=False, answer=False, **options):
    def inputs():
        widths = {"entity": width, "relation": 2 * width if form == "hyperplane" else width}
        widths |= {"answer": width} if answer else {}
        rows = {name: torch.randn(batch, each).requires_grad_() for name, each in widths.items()}
        return rows | {"keep": torch.rand(batch, width) > 0.2}

    def call(x, backend, precision):
        mask = DropoutMask(x["keep"], 1.25) if dropout else None
        found = combine(
            x["entity"],
            x["relation"],
            form,
            dropout=mask,
            penalised=penalised,
            answer=x.get("answer"),
            backend=backend,
        )
        return tuple([each for each in found if each is not None])

    return Case(f"combine-{form}-{name}", inputs, call, ("fp32",), backends=("cpu", "torch"), **options)


SMALL = [
    *(case("plain", form, 5, 38) for form in get_args(Form)),
    *(case("all", form, 7, 70, True, True, True, traced=form == "hyperplane") for form in get_args(Form)),
    case("no-answer", "complex", 1, 2, penalised=True),
]
REAL = [case("step", "complex", 1024, 512, True, True, True)]
SUPPORTED = []
