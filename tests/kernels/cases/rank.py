import torch

from fastkge_kernels.ops.rank.api import rank
from fastkge_kernels.scoring.entity_rows import EntityRows
from fastkge_kernels.scoring.types import KnownAnswers, Queries
from tests.harness.cases import Case

FORMS = ["dot", "l2", "l1", "l2-normals", "l1-normals"]


def signs(rows, width, nonzero):
    """About `nonzero` entries of ±1 a row. Scores are then small integers, exact in bf16 and often tied."""
    return torch.randn(rows, width).sign() * (torch.rand(rows, width) < nonzero / width)


def scoring_inputs(form, queries, entities, width, bias=False, known=0):
    """`known` is the most answers that a query has."""
    x = {"vectors": signs(queries, width, 24), "entities": signs(entities, width, 24)}
    if "normals" in form:
        x["normals"] = signs(queries, width, 3)
    if bias:
        x["bias"] = torch.randint(-4, 5, (entities,)) / 2
    if known:
        lists = [
            torch.randint(entities, (n,)).unique() for n in torch.randint(known + 1, (queries,)).tolist()
        ]
        lengths = torch.tensor([len(answers) for answers in lists])
        x |= {
            "starts": lengths.cumsum(0) - lengths,
            "ends": lengths.cumsum(0),
            "answers": torch.cat(lists).int(),
        }
    return x


def scoring_arguments(x, form, fetched=False):
    """The queries, the entities, and the keywords `bias` and `known`."""
    table = x["entities"]
    queries = Queries(x["vectors"], form.split("-")[0], x.get("normals"), 0.0 if form == "dot" else 6.0)
    known = KnownAnswers(x["starts"], x["ends"], x["answers"]) if "starts" in x else None
    entities = EntityRows(*table.shape, lambda ids: table[ids]) if fetched else table
    return queries, entities, {"bias": x.get("bias"), "known": known}


def case(name, form, queries, entities, width, targets=None, fetched=False, traced=False, **filters):
    def inputs():
        x = scoring_inputs(form, queries, entities, width, **filters)
        x["targets"] = torch.randint(entities, (targets or queries,))
        return x | ({"query_index": torch.randint(queries, (targets,)).sort()[0]} if targets else {})

    def call(x, backend, precision):
        asked, table, keywords = scoring_arguments(x, form, fetched)
        keywords |= {"query_index": x.get("query_index"), "backend": backend, "precision": precision}
        # Integers are compared exactly.
        return (2 * rank(asked, table, x["targets"], **keywords)).long()

    return Case(f"rank-{name}", inputs, call, traced=traced)


SMALL = [
    case("dot-shared-queries", "dot", 19, 150, 37, targets=45, bias=True, known=60, traced=True),
    case("dot-many-tiles", "dot", 140, 300, 20, targets=400, known=9),
    case("dot-one-query", "dot", 1, 41, 5),
    case("dot-fetched", "dot", 7, 200, 16, targets=11, fetched=True, bias=True, known=9),
    *(case(form, form, 21, 70, 19, targets=30, known=20) for form in FORMS[1:]),
]
REAL = [
    case("fb15k-237-256-bias", "dot", 2_285, 14_541, 256, targets=4_093, bias=True, known=50),
    case("fb15k-237-512", "dot", 2_285, 14_541, 512, targets=4_093, known=50),
]
SUPPORTED = [
    case("one-query-200", "dot", 1, 5_000, 200),
    *(case(f"{form}-512", form, 200, 3_000, 512, known=50) for form in FORMS[1:]),
]
