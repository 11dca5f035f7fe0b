"""What must hold for every operation, on every small case."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastkge_kernels.common import private
from tests.harness import cases
from tests.harness.capture import capture
from tests.harness.devices import DEVICE

SMALL = cases.collect("SMALL")
NUMBERS = [
    (case, precision, backend)
    for case in SMALL
    for backend in case.backends
    for precision in case.precisions_on(backend)
]
TRACED = [(case, backend) for case in SMALL if case.traced for backend in case.backends]


def device_of(backend):
    return torch.device("cpu") if backend == "cpu" else DEVICE


@pytest.mark.parametrize(("case", "precision", "backend"), NUMBERS, ids=str)
def test_outputs_and_gradients_match_the_float64_reference(case, precision, backend):
    cases.check(case, backend, precision, device_of(backend))


@pytest.mark.parametrize(("case", "backend"), TRACED, ids=str)
def test_strided_inputs_and_gradients_give_the_same_numbers(case, backend):
    cases.check(case, backend, "fp32", device_of(backend), strided=True)


@pytest.mark.parametrize(("case", "backend"), TRACED, ids=str)
def test_traces_as_one_graph(case, backend):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, backend="aot_eager")
    cases.check(case, backend, "fp32", device_of(backend), call=compiled)


class OurOperators(TorchDispatchMode):
    """Records the first call of each `torch.ops.fastkge` operator."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastkge":
            self.calls.setdefault(func, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("case", "backend"), [each for each in TRACED if each[1] != "torch"], ids=str)
def test_operators_pass_opcheck(case, backend, monkeypatch):
    monkeypatch.setattr(private, "is_traced", lambda: True)
    inputs = cases.make_inputs(case, device_of(backend))
    with OurOperators() as forward:
        outputs = cases.forward(case.call, inputs, backend, "fp32")
    with OurOperators() as backward:
        cases.backward(outputs, inputs)
    assert forward.calls
    for function, call in (forward.calls | backward.calls).items():
        torch.library.opcheck(function, *tree_map_only(torch.Tensor, torch.detach, call))


@pytest.mark.parametrize("case", cases.collect("SMALL", backend="triton"), ids=str)
def test_triton_backend_reads_nothing_back_and_runs_kernels_both_ways(case):
    inputs = cases.make_inputs(case, DEVICE)
    with capture(execute=False) as forward:
        outputs = cases.forward(case.call, inputs, "triton", "fp32")
    with capture(execute=False) as backward:
        gradients = cases.backward(outputs, inputs)
    assert any(name.startswith("triton:") for name in forward)
    assert not gradients or any(name.startswith("triton:") for name in backward)
