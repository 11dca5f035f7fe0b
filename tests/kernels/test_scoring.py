import pytest
import torch
import triton
import triton.language as tl

from fastkge_kernels.common.triton.launch import launch
from fastkge_kernels.scoring import chunked, reference
from fastkge_kernels.scoring.triton.known import known_among, known_in_range
from fastkge_kernels.scoring.triton.scores import score_tile
from fastkge_kernels.scoring.types import KnownAnswers, Queries
from tests.harness import cases
from tests.harness.devices import DEVICE
from tests.kernels.cases.score_loss import FORMS, answer_lists


def weights(form, batch=5, entities=19, width=11):
    shapes = {"vectors": (batch, width), "entities": (entities, width), "bias": (entities,)}
    if form.endswith("normals"):
        shapes["normals"] = (batch, width)
    return {name: (0.4 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}


def queries_of(form, given):
    return Queries(given["vectors"], form.split("-")[0], given.get("normals"), 1.5)


def scores_case(form):
    def call(given, backend, precision):
        arguments = queries_of(form, given), given["entities"], given["bias"]
        if backend == "reference":
            return reference.scores(*arguments)
        return chunked.scores(*arguments, precision)

    return cases.Case(form, lambda: weights(form), call)


@pytest.mark.parametrize(
    ("metric", "normal", "expected"),
    [("dot", None, 11), ("l2", None, -8), ("l1", None, -4), ("l2", [2, 0], -104), ("l1", [2, 0], -12)],
)
def test_reference_matches_scores_worked_by_hand(metric, normal, expected):
    # With w = (2, 0), e = (3, 4) projects to (−9, 4).
    normals = None if normal is None else torch.tensor([normal]).float()
    queries = Queries(torch.tensor([[1.0, 2.0]]), metric, normals, margin=100)
    score = reference.scores(queries, torch.tensor([[3.0, 4.0]]), torch.tensor([0.5]))
    assert score.item() == 100.5 + expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_torch_scores_and_gradients_match_the_reference(form, precision, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_NUMBERS", 2 * 19 * 11)
    cases.check(scores_case(form), "torch", precision, DEVICE)


@pytest.mark.parametrize("form", ["l2-normals", "l1-normals"])
def test_torch_scores_trace_as_one_graph(form):
    case = scores_case(form)
    compiled = torch.compile(case.call, fullgraph=True, backend="aot_eager")
    cases.check(case, "torch", "fp32", DEVICE, strided=True, call=compiled)


@triton.jit
def _store_scores(vectors, normals, entities, out, WIDTH: tl.constexpr):
    rows = tl.arange(0, 16)
    scores = score_tile(vectors, normals, entities, None, rows, rows, 0.0, WIDTH, "l2", True, 32)
    tl.store(out + rows[:, None] * 16 + rows[None, :], scores)


@pytest.mark.parametrize("projected", [False, True])
def test_bf16_tiles_give_the_exact_distances_of_the_rounded_operands(projected):
    entities = 3 + 0.05 * torch.randn(16, 40, device=DEVICE)  # norms dwarf distances
    vectors = entities + 0.05 * torch.randn_like(entities)
    normals = 0.1 * torch.randn_like(entities) if projected else None
    out = torch.empty(16, 16, device=DEVICE)
    launch(_store_scores, (1,), DEVICE, vectors, normals, entities, out, WIDTH=40)
    q, w, e = (x if x is None else x.bfloat16().double() for x in (vectors, normals, entities))
    torch.testing.assert_close(out.double(), reference.scores(Queries(q, "l2", w), e), rtol=1e-4, atol=1e-3)


@triton.jit
def _store_known(starts, ends, answers, answer_count, ids, out, count, BLOCK_E: tl.constexpr):
    queries, first = tl.arange(0, 64), tl.program_id(0) * BLOCK_E
    columns = first + tl.arange(0, BLOCK_E)
    if ids is None:
        found = known_in_range(starts, ends, answers, answer_count, queries, first, BLOCK_E)
    else:
        found = known_among(starts, ends, answers, answer_count, 0, 64, tl.load(ids + columns), 64)
    tl.store(out + queries[:, None] * count + columns[None, :], found)


def known_in_tiles(known, count, block, ids=None):
    out = torch.empty(64, count, dtype=torch.int8, device=DEVICE)
    known = [field.to(DEVICE) for field in known]
    ids = None if ids is None else ids.to(DEVICE)
    launch(_store_known, (count // block,), DEVICE, *known, len(known[2]), ids, out, count, BLOCK_E=block)
    return out.bool().cpu()


@pytest.mark.parametrize(("block", "dtype"), [(32, torch.int64), (128, torch.int32)])
def test_tiles_find_exactly_the_known_answers(block, dtype):
    known = answer_lists(64, 256, 3000, dtype)  # from empty lists to one that holds every entity
    expected, ids = reference.known_mask(known, 256), torch.randint(256, (256,))
    assert expected[0].all()
    assert torch.equal(known_in_tiles(known, 256, block), expected)
    assert torch.equal(known_in_tiles(known, 256, block, ids), expected[:, ids])


def test_tiles_stay_inside_the_index_when_ranges_do_not():
    answers = torch.arange(30)[10:20]  # its neighbours in memory would count as answers
    known = KnownAnswers(torch.full((64,), -5), torch.full((64,), 15), answers)
    assert torch.equal(known_in_tiles(known, 32, 32)[0].nonzero()[:, 0], answers)


def test_the_torch_backend_finds_exactly_the_known_answers():
    known, ids = answer_lists(9, 40, 600), torch.randint(40, (9, 25))
    expected = reference.known_mask(known, 40)
    assert torch.equal(chunked.known_among(known, ids), expected.gather(1, ids))
    assert torch.equal(chunked.known_between(known, 13, 7), expected[:, 13:20])
