"""An epoch through the training loop, with shuffling and without validation."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fastkge
from bench.contenders import EAGER, ON_GPU, baseline_step, is_product, skip_large_step
from bench.measure import Entry, Measure, output
from bench.roofline import step_cost
from bench.workloads import CLASSIC, MODELS, Chosen, as_trained, product_model
from fastkge.runs.progress import Progress
from fastkge.team import ALONE
from fastkge.training.loop import Trainer

# An SDFormer epoch of the whole graph takes minutes on a CPU. There, most run on its first triples.
WORKS: dict[str, tuple[Chosen, int | None]] = {
    "complex-whole-graph": ({"model": "complex"}, None),
    "tiny": (MODELS["tiny"], None),
    **{
        f"{name}-whole-graph" if ON_GPU else f"{name}-{triples}-triples": (
            MODELS[name],
            None if ON_GPU else triples,
        )
        for name, triples in {"sdformer": 1024, **{f"lifted-{model}": 8192 for model in CLASSIC}}.items()
    },
}


def _product(contender: str, chosen: Chosen, graph: fastkge.Graph) -> Entry:
    trainer = Trainer(product_model(chosen, graph, contender), graph, None, ALONE)
    trainer.step.begin_epoch(0, 1)

    def epoch() -> None:
        trainer.progress = Progress()
        trainer.fit()

    return Entry(epoch, first=trainer.step, release=trainer.step.buffers.release)


def _baseline(contender: str, chosen: Chosen, graph: fastkge.Graph) -> Entry:
    step = baseline_step(contender, chosen, graph)

    def epoch() -> None:
        step.begin_epoch()
        for _ in range(step.per_epoch):
            step()

    return Entry(epoch, first=step, check=lambda: bool(step.loss_sum.isfinite()))


def _biggraph(graph: fastkge.Graph, folder: Path) -> Entry:
    pytest.importorskip("torchbiggraph", reason="PyTorch-BigGraph is not installed")
    np.savetxt(folder / "train.tsv", graph.train, fmt="%d", delimiter="\t")
    command = [
        sys.executable,
        "-m",
        "bench.biggraph",
        str(folder / "train.tsv"),
        str(torch.get_num_threads()),
    ]
    return Entry(lambda: float(output(command).split()[-1]), clocked=True)


@pytest.mark.parametrize("work", WORKS)
def test_epoch(work: str, graph: fastkge.Graph, measure: Measure, tmp_path: Path) -> None:
    given, triples = WORKS[work]
    chosen = as_trained(given | {"epochs": 1, "validate_every": 0}, graph)
    graph = replace(graph, train=graph.train[:triples])

    def enter(contender: str) -> Entry:
        if contender == "biggraph":
            return _biggraph(graph, tmp_path)
        skip_large_step(contender, chosen)
        if contender == "reference" and triples is None:
            pytest.skip("a whole epoch of the reference is slow, and its step is timed")
        return (_product if is_product(contender) else _baseline)(contender, chosen, graph)

    cost = step_cost(chosen, graph, -(-2 * len(graph.train) // chosen["batch_size"]))
    measure.race(EAGER + ["biggraph"] * (work == "complex-whole-graph" and not ON_GPU), enter, cost)
