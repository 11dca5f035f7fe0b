import math

import pytest
import torch

from fastkge_kernels.ops.top_k.api import top_k
from fastkge_kernels.scoring import chunked
from fastkge_kernels.scoring.types import Queries
from tests.harness.devices import ALL, DEVICE, FAST
from tests.kernels.test_rank import LargestTensor, given_scores, random_arguments, use_small_chunks

INF = math.inf


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("k", [7, 40])
def test_best_come_first_ties_go_to_the_lower_id_and_the_rest_is_padding(k, backend):
    queries, entities, keywords = given_scores(
        [-2.5, 3, INF, 3, -INF, -0.0, 0.0] + [-INF] * 40, known=[[], [1, 2]]
    )
    scores, ids = top_k(queries, entities, k, **keywords, backend=backend)
    assert ids.tolist() == [[2, 1, 3, 5, 6, 0] + [-1] * (k - 6), [3, 5, 6, 0] + [-1] * (k - 4)]
    assert scores.tolist() == [[INF, 3, 3, 0, 0, -2.5] + [-INF] * (k - 6), [3, 0, 0, -2.5] + [-INF] * (k - 4)]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("nan", [math.nan, -math.nan])
@pytest.mark.parametrize("where", [1, 299], ids=["known", "rival"])
def test_a_nan_score_comes_first(where, nan, backend, monkeypatch):
    use_small_chunks(monkeypatch)
    queries, entities, keywords = given_scores(
        [nan if e == where else -e for e in range(300)], known=[[0, 1]]
    )
    scores, ids = top_k(queries, entities, 2, **keywords, backend=backend)
    assert scores[0, 0].isnan()
    assert ids.tolist() == [[where, 2]]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("batch", [1, 17])
def test_a_constant_model_gives_the_first_ids(batch, backend, monkeypatch):
    queries = Queries(torch.randn(batch, 50, device=DEVICE))
    entities = torch.randn(1, 50, device=DEVICE).repeat(203, 1)
    assert top_k(queries, entities, 3, backend=backend)[1].tolist() == [[0, 1, 2]] * batch


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(("k", "fetched"), [(3, True), (20, False), (40, False), (150, True)])
def test_many_chunks_match_the_reference(k, fetched, backend, monkeypatch):
    use_small_chunks(monkeypatch)
    queries, entities, keywords = random_arguments("dot", 18, 300, 16, fetched=fetched, bias=True, known=200)
    expected = top_k(queries, entities, k, **keywords, backend="reference")
    torch.testing.assert_close(
        top_k(queries, entities, k, **keywords, backend=backend), expected, rtol=0, atol=0
    )


def test_triton_takes_a_large_k_a_slab_at_a_time(monkeypatch):
    from fastkge_kernels.ops.top_k.triton import select

    monkeypatch.setattr(select, "_KEYS_AT_ONCE", 1)
    queries, entities, keywords = random_arguments("dot", 3, 300, 16, bias=True, known=50)
    expected = top_k(queries, entities, 50, **keywords, backend="reference")
    torch.testing.assert_close(
        top_k(queries, entities, 50, **keywords, backend="triton"), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_distinct_scores_are_found_without_the_whole_matrix(backend, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_NUMBERS", 1 << 21)
    vectors, entities = torch.randn(2_100, 8), torch.randn(9_000, 8)
    with LargestTensor() as largest:
        scores, ids = top_k(Queries(vectors), entities, 10, backend=backend)
    assert largest.numel < 2_100 * 9_000 / 8
    everything = vectors @ entities.T
    torch.testing.assert_close(scores, everything.topk(10).values)
    torch.testing.assert_close(scores, everything.gather(1, ids))


@pytest.mark.parametrize("backend", ALL)
def test_no_queries_give_no_rows(backend):
    queries, entities, _ = random_arguments("dot", 0, 5, 4)
    assert [result.shape for result in top_k(queries, entities, 7, backend=backend)] == [(0, 7)] * 2


def test_k_must_be_positive():
    queries, entities, _ = random_arguments("dot", 2, 5, 4)
    with pytest.raises(ValueError, match="k must be at least 1"):
        top_k(queries, entities, 0)
