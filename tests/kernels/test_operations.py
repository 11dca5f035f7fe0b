"""What must hold for every operation, on every small case."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.harness import cases
from tests.harness.capture import capture
from tests.harness.devices import DEVICE

SMALL = cases.collect("SMALL")
TRACED = [case for case in SMALL if case.traced]
BACKENDS = ["torch", "triton"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("case", "precision"), [(case, precision) for case in SMALL for precision in case.precisions], ids=str
)
def test_outputs_and_gradients_match_the_float64_reference(case, precision, backend):
    cases.check(case, backend, precision, DEVICE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", TRACED, ids=str)
def test_strided_inputs_and_gradients_give_the_same_numbers(case, backend):
    cases.check(case, backend, "fp32", DEVICE, strided=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", TRACED, ids=str)
def test_traces_as_one_graph(case, backend):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, backend="aot_eager")
    cases.check(case, backend, "fp32", DEVICE, call=compiled)


class OurOperators(TorchDispatchMode):
    """Records the first call of each `torch.ops.fastkge` operator."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastkge":
            self.calls.setdefault(func, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", TRACED, ids=str)
def test_operators_pass_opcheck(case):
    inputs = cases.make_inputs(case, DEVICE)
    with OurOperators() as forward:
        outputs = cases.forward(case.call, inputs, "triton", "fp32")
    with OurOperators() as backward:
        cases.backward(outputs, inputs)
    assert forward.calls
    calls = forward.calls | {
        operator: tree_map_only(torch.Tensor, torch.detach, call) for operator, call in backward.calls.items()
    }
    for operator, (args, kwargs) in calls.items():
        torch.library.opcheck(operator, args, kwargs)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_triton_backend_reads_nothing_back_and_runs_kernels_both_ways(case):
    inputs = cases.make_inputs(case, DEVICE)
    with capture(execute=False) as forward:
        outputs = cases.forward(case.call, inputs, "triton", "fp32")
    with capture(execute=False) as backward:
        gradients = cases.backward(outputs, inputs)
    assert any(name.startswith("triton:") for name in forward)
    assert not gradients or any(name.startswith("triton:") for name in backward)
