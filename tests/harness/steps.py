"""Whole training and evaluation steps at real sizes, for the checks that need no GPU."""

from contextlib import suppress
from functools import cache

import torch

from fastkge import UserError
from fastkge.evaluation import RankingTask
from fastkge.prediction import top_answers
from fastkge.presets import PRESETS
from fastkge.training.step import Step
from tests.harness.capture import capture
from tests.harness.graphs import build, random_graph

_LIFTED = {"lift": 16, "batch_size": 1024, "negatives": 1024}
STEPS = {
    **{name: preset for name, preset in PRESETS.items() if "paper" in name},
    "sdformer-light": {**PRESETS["sdformer-wn18rr"], "batch_size": 512},
    "sdformer-shared": {"model": "sdformer", "batch_size": 512, "negatives": 1024},
    "distmult-by-rows": {"model": "distmult", "row_updates": True, **_LIFTED},
    "sdformer-lifted": {"model": "sdformer", "lift": 16, "batch_size": 512, "negatives": 1024},
    **{
        f"{model}-lifted": {"model": model, **_LIFTED}
        for model in ("transe", "transh", "distmult", "complex")
    },
}


@cache
def graph():
    """FB15k-237's entities and relations. The number of triples shapes no launch."""
    return random_graph(14_541, 237, 2000, 300)


def new_step(name, backend, precision):
    step = Step(build(STEPS[name] | {"backend": backend, "precision": precision}, graph()), graph())
    step.begin_epoch(0, 100)
    return step


def compile_step(name, precision, launches):
    """Under `compiling_for`: the launches of the forward pass, and those of the rest of the step.

    Evaluation and prediction are always float32, so they are compiled with that precision.
    """
    step = new_step(name, "triton", precision)
    step.model.unchecked_loss(*step.batches.draw(step.position))
    forward = len(launches)
    step()
    if precision == "fp32":
        query = graph().test[:1].astype("int64").T[:2]
        # No kernel runs, so a result may hold NaN.
        with suppress(UserError):
            RankingTask(graph().test, graph(), torch.device("cpu")).ranks(step.model)
        with suppress(UserError):
            top_answers(step.model, graph(), *query, top=10, keep_known=False)
    return launches[:forward], launches[forward:]


def count_launches(name, backend):
    """Operations in one bf16 step, views and allocations aside. A Triton step must be capturable."""
    step = new_step(name, backend, "bf16")
    with capture(execute=False, refuse=backend == "triton") as launches:
        step()
    return len(launches)
