import torch

from fastkge_kernels import init_lift_weights, lift, plan_lift
from tests.harness.cases import Case


def case(name, plan, rows, ids=None, **options):
    def inputs():
        tensors = {"rows": 0.5 * torch.randn(rows, plan.input_width)}
        tensors |= {f"weight {index}": weight for index, weight in enumerate(init_lift_weights(plan))}
        tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
        return tensors if ids is None else tensors | {"ids": torch.randint(rows, (ids,))}

    def call(x, backend, precision):
        weights = [x[f"weight {index}"] for index in range(len(plan.layers))]
        return lift(x["rows"], weights, plan, x.get("ids"), backend=backend, precision=precision)

    return Case(f"lift-{name}", inputs, call, **options)


SMALL = [
    case("paper-repeated-ids", plan_lift(16, 512), rows=23, ids=75, traced=True),
    case("one-row", plan_lift(16, 128), rows=1),
    case("one-layer", plan_lift(4, 36, layers=1), rows=9, ids=20),
    case("three-layers-odd", plan_lift(18, 147, layers=3), rows=37),
    case("four-layers", plan_lift(4, 72, layers=4), rows=7, ids=11),
    case("wide-input", plan_lift(144, 200), rows=5, ids=9),
    case("linear", plan_lift(7, 50, kind="linear"), rows=150),
]
REAL = [
    case("step", plan_lift(16, 512), rows=14_541, ids=3_072),
    case("table", plan_lift(16, 512), rows=40_943),
]
SUPPORTED = [
    case("one-id", plan_lift(16, 512), rows=100, ids=1),
    case("4-to-128-one-layer", plan_lift(4, 128, layers=1), rows=1_000, ids=300),
    case("64-to-1024", plan_lift(64, 1024), rows=1_000),
    case("256-to-512-four-layers", plan_lift(256, 512, layers=4), rows=1_000, ids=300),
    case("linear-three-layers", plan_lift(16, 512, layers=3, kind="linear"), rows=1_000, ids=300),
]
