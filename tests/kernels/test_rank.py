import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastkge_kernels import init_lift_weights, lift, plan_lift
from fastkge_kernels.ops.rank.api import rank
from fastkge_kernels.scoring import chunked, passes
from fastkge_kernels.scoring.entity_rows import EntityRows
from fastkge_kernels.scoring.types import KnownAnswers, Queries
from tests.harness.devices import ALL, CPU, DEVICE, FAST
from tests.kernels.cases.rank import FORMS, scoring_arguments, scoring_inputs


def on_device(values):
    return torch.tensor(values, device=DEVICE)


def given_scores(scores, known=None):
    """Arguments with which every query scores entity e as `scores[e]`. `known` has a list a query."""
    lists = known or [[]]
    ends = on_device([len(answers) for answers in lists]).cumsum(0)
    answers = on_device([answer for answers in lists for answer in answers]).long()
    keywords = {
        "bias": on_device(scores),
        "known": KnownAnswers(torch.cat([ends[:1] * 0, ends[:-1]]), ends, answers),
    }
    return (
        Queries(torch.zeros(len(lists), 3, device=DEVICE)),
        torch.ones(len(scores), 3, device=DEVICE),
        keywords,
    )


def random_arguments(form, *sizes, fetched=False, **filters):
    inputs = {name: tensor.to(DEVICE) for name, tensor in scoring_inputs(form, *sizes, **filters).items()}
    return scoring_arguments(inputs, form, fetched)


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_NUMBERS", 128 * 1024)
    monkeypatch.setattr(passes, "CHUNK_NUMBERS", dict.fromkeys(passes.CHUNK_NUMBERS, 1))


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.numel = max(self.numel, result.numel())
        return result


@pytest.mark.parametrize("backend", ALL)
def test_a_rank_counts_better_rivals_and_half_the_ties(backend):
    queries, entities, keywords = given_scores([5.0, 3, 3, 3, 9, 1], known=[[], [1, 4], [0, 2, 3]])
    targets, query_index = on_device([1, 4, 5, 1, 5, 1]), on_device([0, 0, 0, 1, 1, 2])
    ranks = rank(queries, entities, targets, query_index=query_index, **keywords, backend=backend)
    assert ranks.dtype == torch.float64
    assert ranks.tolist() == [4, 1, 6, 3, 4, 2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ALL)
def test_infinite_scores_rank_like_any_others(backend):
    scores = [-math.inf, math.inf, 0, -math.inf, math.inf, 2]
    queries, entities, keywords = given_scores(scores, known=[[5], [5], [5]])
    assert rank(queries, entities, on_device([0, 1, 2]), **keywords, backend=backend).tolist() == [
        4.5,
        1.5,
        3,
    ]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("where", [0, 1, 69], ids=["target", "known", "rival"])
def test_a_nan_score_gives_a_nan_rank(where, backend):
    scores = [math.nan if entity == where else 1.0 for entity in range(70)]
    queries, entities, keywords = given_scores(scores, known=[[0, 1]])
    assert rank(queries, entities, on_device([0]), **keywords, backend=backend).isnan().all()


@pytest.mark.parametrize("backend", ALL)
def test_a_nan_query_spoils_only_its_own_ranks(backend):
    queries, entities, _ = random_arguments("dot", 3, 20, 8)
    queries.vectors[1, 2] = math.nan
    ranks = rank(
        queries, entities, on_device([0, 1, 2, 3]), query_index=on_device([0, 1, 1, 2]), backend=backend
    )
    assert ranks.isnan().tolist() == [False, True, True, False]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", [1, 18])
def test_equal_rows_tie_exactly_wherever_they_lie(batch, form, backend, monkeypatch):
    use_small_chunks(monkeypatch)
    vectors, normals = torch.randn(2, batch, 51, device=DEVICE)  # odd: a thread loads single numbers
    queries = Queries(vectors, form[:3].strip("-"), normals if "normals" in form else None, 0.3)
    entities, bias = torch.randn(1, 51, device=DEVICE).repeat(139, 1), torch.full((139,), 0.7, device=DEVICE)
    ranks = rank(queries, entities, torch.randint(139, (batch,), device=DEVICE), bias=bias, backend=backend)
    assert ranks.tolist() == [70] * batch


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("backend", [CPU, "torch"])
@pytest.mark.parametrize("width", [37, 200, 512])
def test_equal_rows_tie_exactly_at_real_widths(width, form, backend):
    vectors, normals = torch.randn(2, 19, width, device=DEVICE)
    queries = Queries(vectors, form[:3].strip("-"), normals if "normals" in form else None)
    entities = torch.randn(1, width, device=DEVICE).repeat(1_501, 1)
    assert rank(queries, entities, torch.arange(19, device=DEVICE), backend=backend).tolist() == [751] * 19


@pytest.mark.parametrize("backend", FAST)
def test_equal_lifted_rows_tie_exactly(backend):
    plan = plan_lift(16, 128)
    rows, weights = (
        torch.randn(1, 16, device=DEVICE).repeat(71, 1),
        [w.to(DEVICE) for w in init_lift_weights(plan)],
    )
    entities = EntityRows(71, 128, lambda ids: lift(rows, weights, plan, ids, backend=backend))
    assert (
        rank(Queries(torch.randn(1, 128, device=DEVICE)), entities, on_device([3]), backend=backend).item()
        == 36
    )


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("fetched", [False, True])
def test_many_chunks_and_a_query_with_many_targets_match_the_reference(fetched, backend, monkeypatch):
    use_small_chunks(monkeypatch)
    queries, entities, keywords = random_arguments("dot", 35, 300, 16, fetched=fetched, bias=True, known=200)
    query_index = torch.cat([torch.randint(35, (30,)), torch.full((170,), 20)]).sort()[0].to(DEVICE)
    targets = torch.randint(300, (200,), device=DEVICE)
    expected = rank(queries, entities, targets, query_index=query_index, **keywords, backend="reference")
    assert torch.equal(
        rank(queries, entities, targets, query_index=query_index, **keywords, backend=backend), expected
    )


def test_ranks_past_float32s_integers_are_exact_and_need_no_whole_row_of_scores():
    count = (1 << 24) + 4
    entities = EntityRows(count, 1, lambda ids: (ids >= 3).float()[:, None])
    queries = Queries(torch.ones(1, 1))
    with LargestTensor() as largest:
        assert rank(queries, entities, torch.tensor([0]), backend="cpu").item() == count - 1
    assert largest.numel < count / 8


@pytest.mark.parametrize("backend", FAST)
def test_each_chunk_is_fetched_once_however_many_queries_there_are(backend, monkeypatch):
    use_small_chunks(monkeypatch)
    queries, table, _ = random_arguments("dot", 40, 512, 16)
    asked = []
    entities = EntityRows(512, 16, lambda ids: asked.append(ids) or table[ids])
    rank(queries, entities, torch.zeros(40, dtype=torch.int64, device=DEVICE), backend=backend)
    assert max(map(len, asked)) <= 128
    assert torch.cat(asked).bincount()[1:].tolist() == [1] * 511


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("batch", [0, 2])
def test_no_targets_give_no_ranks(batch, backend):
    queries, entities, _ = random_arguments("l2", batch, 5, 4)
    none = on_device([]).long()
    assert rank(queries, entities, none, query_index=none, backend=backend).shape == (0,)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_tensors_rank_alike_under_autocast(dtype, backend):
    queries, entities, _ = random_arguments("dot", 17, 40, 16)
    targets = torch.arange(17, device=DEVICE)
    expected = rank(queries, entities, targets, backend="reference")
    with torch.autocast(DEVICE.type, dtype):
        ranks = rank(Queries(queries.vectors.to(dtype)), entities.to(dtype), targets, backend=backend)
    assert torch.equal(ranks, expected)


@pytest.mark.parametrize(
    ("targets", "query_index"), [([0, 5], [0, 1]), ([0, -1], [0, 1]), ([0, 0], [0, 2]), ([0, 0], [1, 0])]
)
@pytest.mark.parametrize("backend", [CPU, "torch"])
def test_bad_ids_raise_or_on_triton_give_nan(targets, query_index, backend):
    queries, entities, _ = random_arguments("dot", 2, 5, 4)
    targets, query_index = on_device(targets), on_device(query_index)
    with pytest.raises(ValueError, match="from 0 to"):
        rank(queries, entities, targets, query_index=query_index, backend=backend)
    assert rank(queries, entities, targets, query_index=query_index, backend="triton")[1].isnan()


def test_bad_shapes_are_named():
    queries, entities, _ = random_arguments("dot", 2, 5, 4)
    with pytest.raises(ValueError, match=r"targets must have shape \[2\]"):
        rank(queries, entities, on_device([0]))
    with pytest.raises(ValueError, match="fetched rows must have shape"):
        rank(queries, EntityRows(5, 4, lambda ids: entities[ids, :3]), on_device([0, 1]))
    with pytest.raises(ValueError, match="entities, not 0"):
        rank(queries, entities[:0], on_device([0, 1]))
