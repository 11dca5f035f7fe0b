import itertools

import torch

from fastkge_kernels.ops.score_loss.api import score_loss
from fastkge_kernels.scoring.types import KnownAnswers, Queries
from tests.harness.cases import Case

FORMS = ["dot", "l2", "l1", "l2-normals", "l1-normals"]
MODES = ["shared", "per-query", "1vsall", "kvsall"]


def answer_lists(batch, entities, longest, dtype=torch.int32):
    """Mostly short lists in a shuffled index. The first is the longest and the second is empty."""
    lengths = (torch.rand(batch) ** 6 * longest).long() + 1
    lengths[:1], lengths[1:2] = longest, 0
    lists = [torch.randint(entities, (length,)).unique() for length in lengths.tolist()]
    order = torch.randperm(batch)
    answers = torch.cat([torch.zeros(1, dtype=torch.int64), *(lists[query] for query in order)])
    sizes = torch.tensor([len(each) for each in lists], dtype=torch.int64)
    ends = torch.empty_like(sizes).index_copy_(0, order, 1 + sizes[order].cumsum(0))
    return KnownAnswers(ends - sizes, ends, answers.to(dtype))


def case(
    form, mode, loss, *, batch, entities, width, negatives=0, rows=None, bias=True, known=True,
    smoothing=0.2, name=None, **options,
):  # fmt: skip
    """`rows` makes the table a step's lifted rows: that many, drawn with repeats from the entities."""
    metric, table_rows = form.split("-")[0], rows or entities
    scale = {"dot": width**-0.25, "l2": width**-0.5, "l1": 2 / width}[metric]

    def inputs():
        weights = {
            "vectors": scale * torch.randn(batch, width),
            "entities": scale * torch.randn(table_rows, width),
        }
        if form.endswith("normals"):
            weights["normals"] = 1.3 * width**-0.5 * torch.randn(batch, width)
        if bias:
            weights["bias"] = torch.randn(table_rows)
        ids = {}
        if mode != "kvsall":
            ids["targets"] = torch.randint(table_rows, (batch,))
        if mode in ("shared", "per-query"):
            ids["negatives"] = torch.randint(
                table_rows, (negatives,) if mode == "shared" else (batch, negatives)
            )
        if rows:
            ids["entity_ids"] = torch.randint(entities, (rows,))
        if known or mode == "kvsall":
            lists = answer_lists(batch, entities, min(entities, 4000), torch.int64 if rows else torch.int32)
            ids |= dict(zip(("starts", "ends", "answers"), lists, strict=True))
        return {key: weight.requires_grad_() for key, weight in weights.items()} | ids

    def call(given, backend, precision):
        return score_loss(
            Queries(given["vectors"], metric, given.get("normals"), 0.0 if metric == "dot" else 2.0),
            given["entities"],
            given.get("targets"),
            negatives=given.get("negatives"),
            bias=given.get("bias"),
            known=KnownAnswers(given["starts"], given["ends"], given["answers"])
            if "starts" in given
            else None,
            loss=loss,
            smoothing=smoothing,
            entity_ids=given.get("entity_ids"),
            num_entities=entities,
            backend=backend,
            precision=precision,
        )

    if metric == "l1":
        options.setdefault("precisions", ("fp32",))  # L1 has no products to round
    return Case("-".join(filter(None, ["score_loss", form, mode, loss, name])), inputs, call, **options)


def _every_combination():
    """One tile each. The options alternate, so that every form and mode meets each with and without."""
    for index, (form, mode, loss) in enumerate(itertools.product(FORMS, MODES, ["sigmoid", "softmax"])):
        yield case(
            form, mode, loss, batch=3, entities=23, width=7, negatives=11,
            rows=17 if mode in ("shared", "per-query") and index % 3 == 0 else None,
            bias=index % 3 != 1, known=index % 5 != 2, smoothing=0.0 if index % 7 == 3 else 0.2,
            precisions=("fp32", "bf16") if "l1" not in form and index % 3 != 2 else ("fp32",),
        )  # fmt: skip


_TRACED = {"batch": 3, "width": 7, "negatives": 5, "name": "traced", "traced": True, "precisions": ("fp32",)}
_SIDE_64 = {"batch": 66, "entities": 90, "width": 19, "negatives": 70}  # enough tiles for the larger side
SMALL = [
    *_every_combination(),
    case("dot", "per-query", "sigmoid", entities=23, **_TRACED),
    case("l2-normals", "shared", "softmax", entities=23, rows=8, **_TRACED),
    case("dot", "per-query", "sigmoid", batch=2, entities=3500, width=70, negatives=70, name="tiles"),
    case("l2-normals", "shared", "softmax", **_SIDE_64, rows=60, name="tiles"),
    case("dot", "shared", "sigmoid", batch=35, entities=90, width=40, negatives=33, name="tiles"),
    case("l2", "1vsall", "softmax", batch=5, entities=100, width=9, name="tiles"),
    case("dot", "kvsall", "softmax", batch=66, entities=100, width=9, name="tiles"),
    case("l2-normals", "per-query", "softmax", batch=2, entities=900, width=70, negatives=32, name="tiles"),
    case("l1-normals", "shared", "softmax", batch=19, entities=50, width=19, negatives=35, name="tiles"),
    case("l1", "shared", "sigmoid", batch=1, entities=1, width=1, negatives=1, name="ones"),
]  # fmt: skip

_FB15K237 = {"batch": 128, "entities": 14_541, "width": 256, "negatives": 1000}
REAL = [
    case("dot", "shared", "sigmoid", **_FB15K237, name="fb15k-237"),
    case("dot", "per-query", "sigmoid", **_FB15K237, name="fb15k-237"),
    case(
        "l2-normals", "shared", "softmax", batch=512, entities=14_541, rows=1536, width=512, negatives=1024,
        bias=False, known=False, smoothing=0.0, name="lifted",
    ),
]  # fmt: skip

SUPPORTED = [
    case("dot", "kvsall", "softmax", batch=2048, entities=14_541, width=1024, name="wide"),
    case("l2", "1vsall", "sigmoid", batch=300, entities=5000, width=200, name="width-200"),
    case("l1", "1vsall", "softmax", batch=37, entities=2000, width=200, name="width-200"),
    case("l1-normals", "shared", "sigmoid", batch=128, entities=5000, width=512, negatives=256, name="wide"),
    case("l1-normals", "per-query", "softmax", batch=37, entities=5000, width=50, negatives=100, name="odd"),
    case(
        "l2-normals",
        "per-query",
        "softmax",
        batch=1,
        entities=5000,
        width=2049,
        negatives=1,
        name="one-query",
    ),
]
