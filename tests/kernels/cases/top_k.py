from fastkge_kernels.ops.top_k.api import top_k
from tests.harness.cases import Case
from tests.kernels.cases.rank import FORMS, scoring_arguments, scoring_inputs


def case(name, form, queries, entities, width, k, fetched=False, traced=False, **filters):
    def call(x, backend, precision):
        asked, table, keywords = scoring_arguments(x, form, fetched)
        return top_k(asked, table, k, **keywords, backend=backend, precision=precision)

    def inputs():
        return scoring_inputs(form, queries, entities, width, **filters)

    return Case(f"top_k-{name}", inputs, call, traced=traced)


SMALL = [
    case("dot", "dot", 19, 150, 37, k=5, bias=True, known=60, traced=True),
    case("dot-many-tiles", "dot", 70, 700, 20, k=3, known=9),
    case("dot-one-query", "dot", 1, 300, 5, k=1),
    case("dot-fetched", "dot", 7, 200, 16, k=10, fetched=True, bias=True, known=9),
    case("dot-large-k", "dot", 5, 260, 16, k=100, known=200),
    case("dot-too-few-left", "dot", 6, 9, 16, k=12, known=20),
    *(case(form, form, 21, 70, 19, k=4, known=20) for form in FORMS[1:]),
]
REAL = [
    case("fb15k-237-256-bias", "dot", 1_024, 14_541, 256, k=10, bias=True, known=50),
    case("fb15k-237-512-one-query", "dot", 1, 14_541, 512, k=10, known=50),
]
SUPPORTED = [
    case("1000-of-200", "dot", 37, 5_000, 200, k=1_000),
    case("l2-normals-512", "l2-normals", 200, 3_000, 512, k=32, known=50),
    case("l1-normals-512", "l1-normals", 200, 3_000, 512, k=10, known=50),
]
