"""Who is timed, and when a contender is left out.

fastkge                      the product as it runs by default
fastkge-ungraphed            the same with cuda_graph=false
dense-adam                   the product with row_updates=false
reference                    the product on its reference backend: the equations in eager PyTorch
baseline-PRECISION-MODE      bench/baseline, eager or compiled; on a GPU a step is one CUDA graph
ungraphed-PRECISION-eager    the baseline's step on a GPU without the graph
predictor, pykeen            the ONNX export, and PyKEEN
"""

import pytest
import torch

import fastkge
from bench.baseline.training import Step as BaselineStep
from bench.roofline import TRAINING
from bench.workloads import Chosen, baseline_model
from tests.harness.devices import DEVICE

ON_GPU = DEVICE.type == "cuda"
# Emulated bf16 is never the faster.
PRECISIONS = ("bf16", "fp32") if TRAINING == "bf16" else ("fp32",)
EAGER = ["fastkge", "reference", *(f"baseline-{precision}-eager" for precision in PRECISIONS)]
COMPILED = [f"baseline-{precision}-compiled" for precision in PRECISIONS]
UNGRAPHED = ["fastkge-ungraphed", *(f"ungraphed-{each}-eager" for each in PRECISIONS)] if ON_GPU else []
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
    step.begin_epoch()
    return step
