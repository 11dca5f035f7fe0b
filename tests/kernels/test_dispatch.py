import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import fastkge_kernels
from fastkge_kernels import Queries, fastest_precision, gather, rank, resolve_backend, score_loss, top_k
from tests.harness import cases

PACKAGE = Path(fastkge_kernels.__file__).parent


def traced(*operations):
    return [case for case in cases.collect("SMALL", operations) if case.traced]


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
    traced("gather", "combine", "lift", "token_attention", "multiscale_conv", "projection", "score_loss"),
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


@pytest.mark.parametrize(
    "case", traced("gather", "combine", "lift", "token_attention", "score_loss"), ids=str
)
def test_second_derivatives_are_the_references(case):
    results = []
    for backend in ("cpu", "reference"):
        inputs = cases.make_inputs(case, "cpu")
        leaves = [each for each in inputs.values() if each.requires_grad]
        total = sum(each.square().sum() for each in cases.forward(case.call, inputs, backend, "fp32"))
        first = torch.autograd.grad(total, leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
        results.append({f"grad {place}": each for place, each in enumerate(second)})
    assert max(cases.relative_errors(*results).values()) < cases.FP32_TOLERANCE


def test_second_derivatives_through_a_batch_norm_are_refused():
    (case,) = traced("projection")
    inputs = cases.make_inputs(case, "cpu")
    with pytest.raises(RuntimeError, match="second derivatives only on the torch and reference"):
        torch.autograd.grad(case.call(inputs, "cpu", "fp32")[0].sum(), inputs["weight"], create_graph=True)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_one_compiled_graph_serves_every_batch_size(backend):
    entities, graphs = torch.randn(30, 8), []

    def everything(vectors, targets):
        queries = Queries(vectors)
        loss = score_loss(queries, entities, targets, backend=backend)
        return (
            loss,
            rank(queries, entities, targets, backend=backend),
            top_k(queries, entities, 3, backend=backend),
        )

    torch.compiler.reset()
    compiled = torch.compile(
        everything, dynamic=True, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for batch in (3, 5, 12):
        given = torch.randn(batch, 8), torch.randint(30, (batch,))
        torch.testing.assert_close(compiled(*given), everything(*given))
    assert len(graphs) == 1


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
