"""Each operation alone: `forward` as in training, and `both` with the backward pass too."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn

import fastkge
from bench.baseline import layers, ranking, scoring
from bench.contenders import EAGER, FLOAT32, is_product, skip_if_large
from bench.measure import Entry, Measure
from bench.roofline import RANKING, TRAINING, Cost, count_flops, stock
from bench.workloads import MODELS, SDFORMER, Chosen, recipe
from fastkge_kernels import Precision
from tests.harness.cases import Case, forward, make_inputs
from tests.harness.devices import DEVICE
from tests.kernels.cases import lift, multiscale_conv, projection, rank, score_loss, token_attention, top_k

Inputs = dict[str, Tensor]
Built = tuple[Callable[[], Any], list[Tensor]]
"""The baseline's call, and the weights that it has of its own."""


class Operation(NamedTuple):
    case: Case
    baseline: Callable[[Inputs], Built]


def _module(build: Callable[[], nn.Module], *names: str) -> Callable[[Inputs], Built]:
    def baseline(x: Inputs) -> Built:
        module = build().to(DEVICE)
        if names == ("features",) and torch.is_autocast_enabled(DEVICE.type):  # as the case does
            return lambda: module(x["features"].bfloat16()), list(module.parameters())
        return partial(module, *(x[name] for name in names)), list(module.parameters())

    return baseline


def _encoder(name: str, batch: int, chosen: Chosen) -> list[Operation]:
    theirs, layout = recipe(chosen), fastkge.Settings(**chosen).conv_layout
    return [
        Operation(
            token_attention.case(name, batch, theirs.dim, theirs.tokens, theirs.heads, theirs.layers),
            _module(partial(layers.TokenAttention, theirs), "entity", "relation"),
        ),
        Operation(
            multiscale_conv.case(name, batch, layout),
            _module(partial(layers.MultiscaleConv, theirs), "tokens"),
        ),
        Operation(
            projection.case(name, batch, layout.features, theirs.dim),
            _module(partial(layers.projection, layout.features, theirs), "features"),
        ),
    ]


def _lift(x: Inputs) -> Built:
    net = layers.LiftNet(16, recipe(MODELS["lifted-distmult"]).lift_shapes).to(DEVICE)
    return lambda: net(x["rows"].index_select(0, x["ids"]) if "ids" in x else x["rows"]), list(
        net.parameters()
    )


def _cells(x: Inputs) -> ranking.Cells:
    return ranking.cells(x["starts"], x["ends"], x["answers"])


def _score_loss(loss: str, smoothing: float, x: Inputs) -> Built:
    table, targets, negatives, bias = x["entities"], x["targets"], x["negatives"], x.get("bias")
    query = scoring.Query(x["vectors"], 2.0, x["normals"]) if "normals" in x else scoring.Query(x["vectors"])
    known = scoring.KnownBits(*_cells(x), len(targets), len(table)) if "starts" in x else None
    numbers = torch.arange(len(targets), device=DEVICE)

    def call() -> Tensor:
        if negatives.dim() == 1:
            touched = torch.cat([targets, negatives])
            own, rivals = table.index_select(0, touched).split([len(targets), len(negatives)])
            logits = scoring.shared_logits(query, own, rivals, None if bias is None else bias[touched])
        else:
            logits = scoring.scores(query, table, bias).gather(1, torch.cat([targets[:, None], negatives], 1))
        masked = negatives == targets[:, None] if known is None else known(numbers, negatives)
        return scoring.sampled_loss(logits, masked, len(table), loss, smoothing)

    return call, []


def _rank(x: Inputs) -> Built:
    asked = x["query_index"]
    batches = [
        (x["vectors"][rows], targets, ranking.cells(x["starts"][rows], x["ends"][rows], x["answers"]))
        for rows, targets in zip(
            *(ids.split(ranking.batch_size(ids)) for ids in (asked, x["targets"])), strict=True
        )
    ]
    score = partial(scoring.scores, table=x["entities"], bias=x.get("bias"))
    return lambda: [ranking.ranks(score(scoring.Query(q)), own, known) for q, own, known in batches], []


def _top_k(x: Inputs) -> Built:
    query, known = scoring.Query(x["vectors"]), _cells(x)
    return lambda: ranking.top_k(scoring.scores(query, x["entities"], x.get("bias")), 10, known), []


_SIGMOID, _SOFTMAX = partial(_score_loss, "sigmoid", 0.2), partial(_score_loss, "softmax", 0.0)
_ODD = {"batch": 37, "entities": 14_541, "width": 200, "negatives": 1000, "name": "width-200-batch-37"}
TRAINED = [
    *_encoder("batch-128", 128, SDFORMER),
    *_encoder("batch-1024-8-tokens", 1024, MODELS["sdformer-8-tokens"]),
    *_encoder("width-200-batch-37", 37, MODELS["sdformer-width-200"]),
    *(Operation(case, _lift) for case in lift.REAL),
    *(
        Operation(case, _SIGMOID if "sigmoid" in case.name else _SOFTMAX)
        for case in [*score_loss.REAL, score_loss.case("dot", "per-query", "sigmoid", **_ODD)]
    ),
]
RANKED = [*(Operation(case, _rank) for case in rank.REAL), *(Operation(case, _top_k) for case in top_k.REAL)]
WORKS = {
    **{f"{each.case}-{passes}": each for each in TRAINED for passes in ("forward", "both")},
    **{str(each.case): each for each in RANKED},
}
WORKS["tiny-both"] = _encoder("tiny", 3, SDFORMER | {"layers": 1})[0]


@pytest.mark.parametrize("work", WORKS)
def test_operation(work: str, measure: Measure) -> None:
    ranked, both = WORKS[work] in RANKED, work.endswith("both")
    precision: Precision = "fp32" if ranked else TRAINING
    flops, size = _forward_cost(WORKS[work].case)
    cost = Cost(flops * (3 if both else 1), size * (2 if both else 1), RANKING if ranked else precision)
    measure.race(FLOAT32 if ranked else EAGER, partial(_enter, work, precision), cost)


def _enter(work: str, precision: Precision, contender: str) -> Entry:
    case, baseline = WORKS[work]
    x = make_inputs(case, DEVICE)
    if "normals" in x:
        skip_if_large(contender, [len(x["vectors"]), x["negatives"].shape[-1], x["vectors"].shape[1]])
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled="bf16" in contender)
    call: Callable[[], Any]
    weights: list[Tensor] = []
    if is_product(contender):
        backend = "reference" if contender == "reference" else "auto"
        call = partial(forward, case.call, x, backend, precision if backend == "auto" else stock(precision))
    else:
        with autocast:
            theirs, weights = baseline(x)
        call = autocast(lambda: (theirs(),))
    if work.endswith("both"):
        leaves = weights + [tensor for tensor in x.values() if tensor.requires_grad]
        seed, forward_call = torch.randn_like(call()[0]), call

        def call() -> object:
            return torch.autograd.grad(forward_call()[0], leaves, seed, allow_unused=True)

    return Entry(call)


@cache
def _forward_cost(case: Case) -> tuple[int, int]:
    """FLOPs of the products, and bytes of the inputs and outputs."""
    x = make_inputs(case, DEVICE)
    if "vectors" not in x:
        outputs: list[Tensor] = []
        flops = count_flops(lambda: outputs.extend(forward(case.call, x, "reference", stock(TRAINING))))
        return flops, sum(tensor.nbytes for tensor in [*x.values(), *outputs])
    rows = len(x["entities"])
    candidates = 1 + x["negatives"].shape[-1] if "negatives" in x else rows
    if "negatives" in x:  # only the rows that are candidates need be read
        x["entities"] = x["entities"][: len(x["targets"]) + x["negatives"].numel()]
    flops = 2 * x["vectors"].numel() * candidates * (2 if "normals" in x else 1)
    return flops, sum(tensor.nbytes for tensor in x.values())
