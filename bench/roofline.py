"""The least time that some work could take: its products at peak rate, or its bytes at peak bandwidth."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import fastkge
from bench.workloads import Chosen
from fastkge.models import build_model
from fastkge.settings import parse_settings
from fastkge_kernels import Precision, fastest_precision
from tests.harness.devices import DEVICE

TRAINING: Precision = fastest_precision(DEVICE)
RANKING: Precision = "int16" if TRAINING == "int16" else "fp32"
"""The cheapest products that still give float32 ranks."""


def stock(precision: Precision) -> Precision:
    """What stock PyTorch has in its place."""
    return "fp32" if precision == "int16" else precision


class Cost(NamedTuple):
    """What the work needs, not what a contender spends on it: all contenders have the same roofline."""

    flops: float
    bytes: float
    precision: Precision

    def seconds(self) -> float:
        return max(self.flops / peaks()[f"{self.precision}_flops"], self.bytes / peaks()["bandwidth"])


def synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def lap(call: Callable[[], object]) -> float:
    synchronize()
    started = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - started


@cache
def peaks() -> dict[str, float]:
    """FLOP/s of the fastest large product that PyTorch has, and bytes/s (read and written) of a scaling."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    square = torch.randn(side, side, device=DEVICE)
    half, stream = square.bfloat16(), torch.ones(1 << 27, device=DEVICE)
    fp32 = _best_seconds(lambda: square @ square)
    if DEVICE.type == "cuda":  # three TF32 products also give float32 accuracy
        torch.set_float32_matmul_precision("high")
        fp32 = min(fp32, 3 * _best_seconds(lambda: square @ square))
        torch.set_float32_matmul_precision("highest")
    elif torch.backends.mkldnn.is_available():
        blocked = square.to_mkldnn()
        fp32 = min(fp32, _best_seconds(lambda: F.linear(blocked, blocked)))
    found = {"fp32_flops": 2 * side**3 / fp32}
    if TRAINING == "bf16":
        found["bf16_flops"] = 2 * side**3 / _best_seconds(lambda: half @ half.T)
    if TRAINING == "int16":  # no library has it: one instruction does the work of two float32 ones
        found["int16_flops"] = 2 * found["fp32_flops"]
    return found | {"bandwidth": 2 * stream.nbytes / _best_seconds(lambda: stream.mul_(1.5))}


def count_flops(call: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        call()
    return int(counter.get_total_flops())


def step_cost(chosen: Chosen, graph: fastkge.Graph, steps: int = 1) -> Cost:
    """Backward costs twice the forward pass. Adam reads four float32 numbers a weight, and writes three."""
    query, row, score, weights = _unit_costs(chosen, graph)
    batch, negatives = chosen["batch_size"], chosen["negatives"]
    rows = len(graph.entities) if chosen.get("candidates") == "per-query" else batch + negatives
    forward = batch * query + rows * row + batch * (1 + negatives) * score
    if chosen.get("row_updates"):
        weights -= (len(graph.entities) - rows - batch) * (chosen["lift"] or chosen["dim"])
    return Cost(steps * 3 * forward, steps * 28 * weights, TRAINING)


def ranking_cost(chosen: Chosen, graph: fastkge.Graph, queries: int, *, lifts: bool = True) -> Cost:
    query, row, score, weights = _unit_costs(chosen, graph)
    return Cost(queries * query + len(graph.entities) * (lifts * row + queries * score), 4 * weights, RANKING)


def _unit_costs(chosen: Chosen, graph: fastkge.Graph) -> tuple[int, int, int, int]:
    """FLOPs to encode a query, to lift a row and to score a candidate; and the number of weights."""
    settings = parse_settings(chosen | {"backend": "reference", "precision": "fp32"})
    model, first = build_model(settings, 1, len(graph.relations)).eval(), torch.zeros(1, dtype=torch.int64)
    weights = (
        sum(weight.numel() for weight in model.parameters())
        + len(graph.entities) * model.entities.rows.numel()
    )
    products = 1 if model.queries(first, first).normals is None else 2
    query, row = count_flops(lambda: model.queries(first, first)), count_flops(lambda: model.embed(first))
    return query, row, 2 * products * model.entities.width, weights


def _best_seconds(call: Callable[[], object]) -> float:
    return min(lap(call) for _ in range(5))
