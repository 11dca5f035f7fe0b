"""Given fastkge's weights, the baseline gives fastkge's numbers: the two are timed at the same work."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bench.baseline
from bench.baseline.ranking import Evaluator, Server, ranks
from bench.baseline.training import Step as BaselineStep
from bench.workloads import CLASSIC, baseline_filter, baseline_model, product_model
from fastkge.evaluation import RankingTask
from fastkge.prediction import top_answers
from fastkge.training.step import Step
from tests.harness.devices import DEVICE
from tests.harness.graphs import SMALL_SDFORMER, random_graph, whole_gradients

GRAPH = random_graph(61, 3, 400, 40)
COMMON = {
    "batch_size": 16,
    "negatives": 30,
    "backend": "reference",
    "schedule": "constant",
    "precision": "fp32",
}
SDFORMER = {"model": "sdformer", **SMALL_SDFORMER, "layers": 2, "mask_known": True}
SDFORMER |= dict.fromkeys(["attention_drop", "emb_drop", "feat_drop", "hid_drop"], 0.0)
RECIPES = {
    "sdformer-per-query": SDFORMER | {"candidates": "per-query", "loss": "sigmoid", "label_smoothing": 0.2},
    "sdformer-shared": SDFORMER | {"loss": "sigmoid", "label_smoothing": 0.2},
    "lifted-sdformer": SDFORMER | {"dim": 128, "lift": 16},
    "transh-per-query": {"model": "transh", "dim": 20, "candidates": "per-query"},
    "transe-l1": {"model": "transe", "dim": 20, "distance": "l1"},
    "distmult-n3-by-rows": {"model": "distmult", "dim": 20, "n3": 0.3, "row_updates": True},
    "complex-n3-per-query": {"model": "complex", "dim": 20, "n3": 0.3, "candidates": "per-query"},
    "distmult-smoothed": {
        "model": "distmult",
        "dim": 20,
        "label_smoothing": 0.1,
        "mask_known": True,
        "weight_decay": 0.1,
    },
    **{f"lifted-{name}": {"model": name, "dim": 128, "lift": 16} for name in CLASSIC},
}


def in_baseline_layout(ours, tensors):
    """Our weights, or their gradients, under the baseline's names."""
    named = {"entities.weight": tensors["entities.rows"], "relations.weight": tensors["relations"]}
    for index in range(len(ours.entities.filters)):
        named[f"lift.layers.{index}.weight"] = tensors[f"entities.filters.{index}"]
    if ours.name() != "sdformer":
        return named
    named["bias"] = tensors["bias"]
    for kind in ("weight", "bias"):
        for side in range(2):
            named[f"attention.norms.{side}.{kind}"] = tensors[f"attention.token_norm_{kind}"][side]
        for layer in range(ours.settings.layers):
            block = f"attention.blocks.{layer}"
            for side in range(2):
                named[f"{block}.norms.{side}.{kind}"] = tensors[f"attention.norm_{kind}"][layer, side]
            for linear in ("qkv", "out", "up", "down"):
                named[f"{block}.{linear}.{kind}"] = tensors[f"attention.{linear}_{kind}"][layer]
        named[f"conv.image.0.{kind}"] = tensors[f"image_norm.{kind}"]
        named[f"projection.0.{kind}"] = tensors[f"projection.{kind}"]
        named[f"projection.2.{kind}"] = tensors[f"query_norm.{kind}"]
        for index, scale in enumerate(ours.layout.scales):
            named[f"conv.scales.{index}.1.{kind}"] = tensors[f"map_norm.{kind}"][scale.maps]
            filters = tensors["filters"][scale.taps].T
            named[f"conv.scales.{index}.0.weight"] = filters.reshape(-1, 2, scale.height, scale.width)
    return named


@pytest.fixture(params=RECIPES)
def twins(request):
    """In float64, where no rounding can swap two ranks."""
    chosen = COMMON | RECIPES[request.param]
    ours, theirs = product_model(chosen, GRAPH, "reference").double(), baseline_model(chosen, GRAPH).double()
    with torch.no_grad():
        for weight in ours.parameters():
            weight += 0.1 * torch.randn_like(weight)
        weights = in_baseline_layout(ours, ours.state_dict())
        for name, weight in theirs.named_parameters():
            weight.copy_(weights.pop(name))
    assert not weights
    return ours, theirs


def test_a_step_gives_the_same_loss_and_gradients(twins):
    ours, theirs = twins
    step = Step(ours, GRAPH)
    other = BaselineStep(theirs, torch.tensor(GRAPH.train), bf16=False, compiled=False, graphed=False)
    step.begin_epoch(0, 1)
    other.order.copy_(step.batches._order)
    for each in (step, other):
        torch.manual_seed(1)
        each()
    assert other.loss_sum.item() == pytest.approx(step.loss.item(), rel=1e-5)
    expected = in_baseline_layout(ours, whole_gradients(step))
    found = {name: weight.grad.to_dense() for name, weight in theirs.named_parameters()}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("twins", ["sdformer-shared"], indirect=True)
def test_the_formulations_for_bf16_on_a_cpu_give_the_same_queries(twins):
    model = twins[1].float().cpu()
    entity, relation = torch.randn(2, 16, 32)
    expected = model.encode(entity, relation).vectors
    weight = model.projection[0].weight.data
    for scale in twins[0].layout.scales:  # channels come first
        weight[:, scale.features] = weight[:, scale.features].unflatten(1, (-1, 3)).mT.flatten(1)
    with torch.autocast("cpu", torch.bfloat16):
        found = model.encode(entity, relation).vectors
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_ranks_and_top_answers_are_the_same(twins):
    ours, theirs = twins
    known = baseline_filter(GRAPH)
    found = Evaluator(theirs, torch.tensor(GRAPH.test, device=DEVICE), known, compiled=False)()
    np.testing.assert_array_equal(found, RankingTask(GRAPH.test, GRAPH, DEVICE).ranks(ours))
    heads, relations, _ = GRAPH.test.astype(np.int64).T
    best, ids = Server(theirs, known)(torch.tensor(heads), torch.tensor(relations), 5)
    expected_best, expected_ids = top_answers(ours, GRAPH, heads, relations, 5, keep_known=False)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(best, expected_best, rtol=1e-6)


def test_a_tie_takes_the_mean_rank():
    known = torch.tensor([0]), torch.tensor([4])
    assert ranks(torch.tensor([[3.0, 2, 2, 1, 9]]), torch.tensor([1]), known).tolist() == [2.5]


def test_the_baseline_imports_only_torch_and_the_standard_library():
    files = Path(bench.baseline.__file__).parent.glob("*.py")
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    foreign = {name.split(".")[0] for name in modules if not name.startswith("bench.baseline")}
    assert foreign - sys.stdlib_module_names == {"torch"}
