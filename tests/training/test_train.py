import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fastkge
from fastkge.training.step import Step
from tests.harness.graphs import MODELS, SMALL_SDFORMER, ring, ring_triples, umls

QUICK = {"model": "complex", "dim": 8, "batch_size": 32}


def test_the_triton_backend_trains_and_ranks_on_umls_as_the_torch_backend_does():
    """Without a GPU this runs through the interpreter, so the steps are few."""
    settings = SMALL_SDFORMER | {"max_steps": 3, "batch_size": 8, "lr": 0.02, "precision": "fp32"}
    graph = fastkge.Graph(umls().entities, umls().relations, umls().train, umls().valid[:0], umls().test[:5])
    triton, stock = (
        fastkge.train(graph, backend=backend, **settings).result for backend in ("triton", "torch")
    )
    assert triton["backend"] == "triton"
    assert triton["mr"] == pytest.approx(stock["mr"], rel=0.02)
    assert triton["loss"] == pytest.approx(stock["loss"], rel=1e-3)


@pytest.mark.parametrize("name", ["sdformer", "complex-lifted"])
def test_a_seed_decides_a_cpu_run_and_the_callers_generator_is_left_alone(name):
    before = torch.get_rng_state()
    losses = [
        fastkge.train(ring(), **MODELS[name], epochs=2, seed=seed, device="cpu").result["loss"]
        for seed in (1, 1, 2)
    ]
    assert losses[0] == losses[1] != losses[2]
    assert torch.equal(before, torch.get_rng_state())


def test_early_stopping_keeps_the_weights_that_validated_best(tmp_path):
    seen = []
    run = fastkge.train(
        umls(), **QUICK, lr=2.0, schedule="constant", patience=2, out=tmp_path, on_epoch=seen.append
    )
    scores = [row["valid_mrr"] for row in seen]
    assert seen == run.history
    assert scores.index(max(scores)) == len(scores) - 3
    assert run.evaluate("valid")["mrr"] == fastkge.load_run(tmp_path).evaluate("valid")["mrr"] == max(scores)


def test_max_steps_ends_a_run_in_the_middle_of_an_epoch():
    run = fastkge.train(ring(), **QUICK, max_steps=207, patience=0, evaluate=False)
    assert run.result["steps"] == run.history[-1]["steps"] == 207
    assert "mrr" not in run.result


def test_the_schedule_decays_to_its_end_within_a_time_limit(monkeypatch):
    rates, run = [], Step.run

    def timed(step):
        rates.append(step.optimizer._schedule[int(step.position), 0].item())
        run(step)

    monkeypatch.setattr(Step, "run", timed)
    monkeypatch.setattr(time, "monotonic", lambda: len(rates))  # a second a step
    fastkge.train(ring(), **QUICK, lr=0.01, epochs=1000, time_limit=100, patience=0, device="cpu")
    assert len(rates) == 100
    assert max(rates) == pytest.approx(0.01, rel=0.05)
    assert rates[-1] < 0.0005


def test_a_nan_loss_stops_the_run_with_the_last_checkpoint_intact(tmp_path, monkeypatch):
    calls, loss = itertools.count(1), fastkge.Model.unchecked_loss
    poison = lambda: torch.nan if next(calls) > 12 else 1.0  # noqa: E731
    monkeypatch.setattr(fastkge.Model, "unchecked_loss", lambda *batch: loss(*batch) * poison())
    with pytest.raises(fastkge.UserError, match=r"NaN.*checkpoint of step 12 is intact.*Lower lr"):
        fastkge.train(ring(), **QUICK, out=tmp_path, checkpoint_seconds=0, device="cpu")
    assert fastkge.load_run(tmp_path).evaluate()["mrr"] > 0
    monkeypatch.undo()
    assert fastkge.train(out=tmp_path, resume=True).result["steps"] > 12


def test_running_out_of_memory_names_the_settings_to_lower(monkeypatch):
    monkeypatch.setattr(Step, "run", lambda step: torch.empty(1 << 50, device=step.model.device))
    with pytest.raises(fastkge.UserError, match="out of memory: lower batch_size"):
        fastkge.train(ring(), **QUICK)


def test_sdformer_trains_on_a_single_triple():
    run = fastkge.train(fastkge.load_graph(ring_triples()[:1]), **SMALL_SDFORMER, epochs=2)
    assert run.result["steps"] == 2
    assert "mrr" not in run.result


def test_the_start_of_training_reports_the_graphs_flaws(caplog):
    graph = ring()
    fastkge.train(
        fastkge.Graph(graph.entities, graph.relations, graph.train, graph.valid, graph.train[:3]),
        **QUICK,
        epochs=1,
    )
    assert "3 of test" in caplog.text


FLOORS = {"sdformer": 0.75, "transe": 0.7, "transh": 0.7, "distmult": 0.8, "complex": 0.85}
DEFAULTS_ON_UMLS = """
import sys, fastkge
from tests.harness.graphs import umls
for model in sys.argv[1:]:
    runs = (fastkge.train(umls(), model=model, lift=lift, epochs=3, evaluate=False) for lift in (None, 16))
    print(min(run.evaluate("valid")["mrr"] for run in runs))
"""


def test_each_models_default_passes_a_floor_on_umls_in_a_few_epochs_plain_and_lifted():
    """In a process of its own, on kernels as users get them: without bounds checks."""
    command, environment = (
        [sys.executable, "-c", DEFAULTS_ON_UMLS, *FLOORS],
        os.environ | {"FASTKGE_CHECK_BOUNDS": "0"},
    )
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = dict(zip(FLOORS, map(float, done.stdout.split()), strict=True))
    assert all(found[model] > floor for model, floor in FLOORS.items()), found
