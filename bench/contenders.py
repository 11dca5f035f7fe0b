"""Who is timed, and when a contender is left out.

fastkge                      the product as it runs by default
fastkge-ungraphed            the same with cuda_graph=false
dense-adam                   the product with row_updates=false
reference                    the product on its reference backend: the equations in eager PyTorch
baseline-PRECISION-MODE      bench/baseline, eager or compiled; on a GPU a step is one CUDA graph
ungraphed-PRECISION-eager    the baseline's step on a GPU without the graph
fastkge-fp32                 the same with precision=fp32, where the default is int16
predictor                    the ONNX export
pykeen, biggraph             PyKEEN and PyTorch-BigGraph
"""

from collections.abc import Callable
from functools import partial
from itertools import count

import pytest
import torch

import fastkge
from bench.baseline.training import Step as BaselineStep
from bench.measure import Entry
from bench.roofline import TRAINING
from bench.workloads import Chosen, baseline_model, product_model
from fastkge.training.step import Step
from tests.harness.devices import DEVICE

ON_GPU = DEVICE.type == "cuda"
# Emulated bf16 is never the faster.
PRECISIONS = ("bf16", "fp32") if TRAINING == "bf16" else ("fp32",)
EAGER = ["fastkge", "reference", *(f"baseline-{precision}-eager" for precision in PRECISIONS)]
COMPILED = [f"baseline-{precision}-compiled" for precision in PRECISIONS]
UNGRAPHED = ["fastkge-ungraphed", *(f"ungraphed-{each}-eager" for each in PRECISIONS)] if ON_GPU else []
UNROUNDED = ["fastkge-fp32"] if TRAINING == "int16" else []
FLOAT32 = ["fastkge", "reference", "baseline-fp32-eager"]


def is_product(contender: str) -> bool:
    return contender.startswith(("fastkge", "reference"))


def skip_if_large(contender: str, shape: list[int]) -> None:
    """The reference holds several float32 tensors of this shape at once."""
    size = 4 * torch.Size(shape).numel()
    if contender == "reference" and size > (4e9 if ON_GPU else 1e9):
        pytest.skip(f"the reference makes several tensors of shape {shape}, {size / 1e9:.1f} GB each")


def skip_large_step(contender: str, chosen: Chosen) -> None:
    if chosen.get("candidates") == "per-query" or is_distance(chosen):
        skip_if_large(contender, [chosen["batch_size"], chosen["negatives"], fastkge.Settings(**chosen).dim])


def skip_large_ranking(contender: str, chosen: Chosen, queries: int, entities: int) -> None:
    width = fastkge.Settings(**chosen).dim
    skip_if_large(contender, [queries, entities, width] if is_distance(chosen) else [queries, entities])
    skip_if_large(contender, [entities, width])


def is_distance(chosen: Chosen) -> bool:
    return chosen["model"] in ("transe", "transh")


def baseline_step(contender: str, chosen: Chosen, graph: fastkge.Graph) -> BaselineStep:
    kind, precision, mode = contender.split("-")
    # What a skilled user turns on for training. The suites' conftest turns them off again.
    if ON_GPU:
        torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision("high")
    step = BaselineStep(
        baseline_model(chosen, graph),
        torch.tensor(graph.train),
        bf16=precision == "bf16",
        compiled=mode == "compiled",
        graphed=ON_GPU and kind == "baseline",
    )
    return step


def step_entry(contender: str, chosen: Chosen, graph: fastkge.Graph) -> Entry:
    """Steps, for as many epochs as it takes."""
    skip_large_step(contender, chosen)
    step: Step | BaselineStep
    if is_product(contender):
        step = ours = Step(product_model(chosen, graph, contender), graph)
        per_epoch, release = ours.batches.per_epoch, ours.buffers.release
        begin: Callable[[], None] = partial(ours.begin_epoch, 0, per_epoch)
    else:
        step = theirs = baseline_step(contender, chosen, graph)
        per_epoch, release, begin = theirs.per_epoch, None, theirs.begin_epoch
    begin()
    done = count(1)

    def call() -> None:
        step()
        if next(done) % per_epoch == 0:
            begin()

    return Entry(call, release=release, graphed=step.graphed, check=lambda: bool(step.loss_sum.isfinite()))
