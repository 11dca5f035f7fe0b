import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import fastkge_kernels
from fastkge_kernels import Queries, fastest_precision, gather, resolve_backend, score_loss
from tests.harness import cases

PACKAGE = Path(fastkge_kernels.__file__).parent


def test_auto_is_cpu_on_a_cpu_and_torch_on_a_device_with_no_kernels():
    assert [resolve_backend("auto", torch.device(name)) for name in ("cpu", "mps")] == ["cpu", "torch"]


def test_a_backend_that_an_operation_lacks_is_an_error():
    with pytest.raises(ValueError, match="gather has no triton backend, only cpu, torch, reference"):
        gather(torch.ones(3), torch.arange(2), backend="triton")


def test_the_cpu_backend_refuses_another_device():
    with pytest.raises(ValueError, match="runs on CPU tensors, not on meta"):
        gather(torch.ones(3, device="meta"), torch.arange(2, device="meta"), backend="cpu")


@pytest.mark.parametrize("backend", ["torch", "reference", "triton"])
def test_int16_is_refused_and_never_chosen_on_other_backends(backend):
    assert fastest_precision(torch.device("cpu"), backend) != "int16"
    with pytest.raises(ValueError, match="int16 precision needs the cpu backend"):
        score_loss(
            Queries(torch.ones(1, 2)), torch.ones(3, 2), torch.arange(1), backend=backend, precision="int16"
        )


@pytest.mark.parametrize(
    "case",
    [
        each
        for each in cases.collect("SMALL", backend="cpu")
        if each.traced and "adam" not in each.name and not each.name.startswith(("rank", "top_k"))
    ],
    ids=str,
)
def test_a_second_backward_pass_gives_the_same_gradients(case):
    inputs = cases.make_inputs(case, "cpu")
    roots = [each for each in cases.forward(case.call, inputs, "cpu", "fp32") if each.requires_grad]
    leaves, seeds = (
        [each for each in inputs.values() if each.requires_grad],
        list(map(torch.randn_like, roots)),
    )
    first, second = (torch.autograd.grad(roots, leaves, seeds, retain_graph=True) for _ in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_no_function_shadows_a_subpackage():
    for module in pkgutil.iter_modules(fastkge_kernels.__path__):
        assert getattr(fastkge_kernels, module.name) is importlib.import_module(
            f"fastkge_kernels.{module.name}"
        )


def test_private_torch_calls_stand_in_one_module():
    files = [*PACKAGE.rglob("*.py"), *(PACKAGE.parents[1] / "fastkge").rglob("*.py")]
    private = {path.name for path in files if re.search(r"torch(\.\w+)*\._[A-Za-z]", path.read_text("utf-8"))}
    assert private == {"private.py"}


def test_an_operation_imports_no_other():
    for path in PACKAGE.rglob("*.py"):
        used, parts = (
            set(re.findall(r"fastkge_kernels\.ops\.(\w+)", path.read_text("utf-8"))),
            path.relative_to(PACKAGE).parts,
        )
        assert len(parts) == 1 or used <= {parts[1]}, path
