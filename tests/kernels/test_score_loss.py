import math

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastkge_kernels.ops.score_loss import cpu
from fastkge_kernels.ops.score_loss.api import score_loss
from fastkge_kernels.ops.score_loss.triton import forward_pass, tiling
from fastkge_kernels.scoring import chunked
from fastkge_kernels.scoring.types import KnownAnswers, Queries
from tests.harness import cases
from tests.harness.capture import capture
from tests.harness.devices import ALL, CPU, DEVICE, FAST
from tests.kernels.cases.score_loss import MODES, REAL, case

LOSSES = ["sigmoid", "softmax"]
TINY = {"batch": 3, "entities": 23, "width": 7, "negatives": 11}


def ids(*values):
    return torch.tensor(values, dtype=torch.int64, device=DEVICE)


def changed(base, change):
    """The same case, with some inputs replaced by `change(inputs)`."""

    def inputs():
        given = base.inputs()
        with torch.no_grad():
            replaced = change(given)
        return given | {name: new.requires_grad_(given[name].requires_grad) for name, new in replaced.items()}

    return cases.Case(base.name, inputs, base.call)


def test_reference_is_cross_entropy_over_all_entities():
    vectors, entities, targets = torch.randn(5, 4), torch.randn(9, 4), torch.randint(9, (5,))
    loss = score_loss(Queries(vectors), entities, targets, loss="softmax", smoothing=0.3, backend="reference")
    torch.testing.assert_close(
        loss, functional.cross_entropy(vectors @ entities.T, targets, label_smoothing=0.3)
    )


@pytest.mark.parametrize("backend", ALL)
def test_losses_match_values_worked_by_hand(backend):
    # Row 0 is the target, row 1 is the same entity again, row 2 is known, and row 3 is a true negative.
    queries, entities = Queries(ids(1)[None].float()), ids(2, 5, 7, -1)[:, None].float()
    known = KnownAnswers(ids(1), ids(3), ids(9, 4, 6))
    sampled = {"negatives": ids(1, 2, 3, 3), "entity_ids": ids(8, 8, 6, 9), "num_entities": 20}

    def loss(name, targets, **options):
        return score_loss(
            queries, entities, targets, loss=name, smoothing=0.2, backend=backend, **options
        ).item()

    def bce(score, label):
        return math.log(1 + math.exp(score)) - label * score

    expected = (bce(2, 0.85) + 2 * bce(-1, 0.05)) / 5
    assert loss("sigmoid", ids(0), known=known, **sampled) == pytest.approx(expected, rel=1e-5)
    expected = math.log(math.exp(2) + 2 * 5 * math.exp(-1)) - 0.8 * 2 - 0.2 * (2 - 2 * 5) / 11
    assert loss("softmax", ids(0), known=known, **sampled) == pytest.approx(expected, rel=1e-5)

    known = KnownAnswers(ids(0), ids(2), ids(0, 2))
    expected = (bce(2, 1) + bce(5, 0.2) + bce(-1, 0.2)) / 4
    assert loss("sigmoid", ids(0), known=known) == pytest.approx(expected, rel=1e-5)
    expected = math.log(sum(map(math.exp, (2, 5, 7, -1)))) - 0.8 * 9 / 2 - 0.2 * 13 / 4
    assert loss("softmax", None, known=known) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mode", MODES)
def test_large_logits_stay_accurate(mode, loss, backend):
    large = changed(case("dot", mode, loss, **TINY), lambda given: {"bias": 1e4 * given["bias"]})
    cases.check(large, backend, "fp32", DEVICE)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("negatives", [[1, 2, 0], [[1, 2, 0]], [], [[]], None], ids=str)
def test_a_query_with_no_rival_has_no_softmax_loss(negatives, backend):
    entities = (100 * torch.randn(3, 4, device=DEVICE)).requires_grad_()
    loss = score_loss(
        Queries(torch.randn(1, 4, device=DEVICE)), entities, ids(0),
        negatives=None if negatives is None else ids(*negatives),
        known=KnownAnswers(ids(0), ids(2), ids(1, 2)), loss="softmax", smoothing=0.1, backend=backend,
    )  # fmt: skip
    loss.backward()
    assert loss.abs() < 1e-4
    assert entities.grad.abs().max() < 1e-6


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("mode", MODES)
def test_an_empty_index_of_answers_matches_the_reference(mode, backend):
    def empty(given):
        return {"starts": 0 * given["starts"], "ends": 0 * given["ends"], "answers": given["answers"][:0]}

    cases.check(changed(case("dot", mode, "softmax", **TINY), empty), backend, "fp32", DEVICE)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mode", MODES)
def test_an_empty_batch_gives_zeros(mode, loss, backend):
    with cases.unwritten_memory_as_nan():
        results = cases.run(case("l2", mode, loss, **TINY | {"batch": 0}), backend, "fp32", DEVICE)
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("mode", ["shared", "per-query", "1vsall"])
def test_bf16_distances_survive_norms_that_dwarf_them(mode, backend):
    def far_from_the_origin(given):
        return {name: (given[name] + 4).bfloat16().float() for name in ("vectors", "entities")}

    far = changed(case("l2", mode, "softmax", **TINY), far_from_the_origin)
    expected = cases.run(far, "reference", "fp32", DEVICE, double=True)["output 0"]
    assert cases.run(far, backend, "bf16", DEVICE)["output 0"].item() == pytest.approx(
        expected.item(), rel=2e-3
    )


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("form", ["dot", "l2-normals", "l1-normals"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_under_autocast_give_the_float32_loss(form, dtype, backend):
    half = changed(
        case(form, "shared", "softmax", **TINY),
        lambda given: {name: value.to(dtype) for name, value in given.items() if value.requires_grad},
    )
    with torch.autocast(DEVICE.type, dtype):
        actual = cases.run(half, backend, "fp32", DEVICE)
    errors = cases.relative_errors(actual, cases.run(half, "reference", "fp32", DEVICE, double=True))
    assert actual["output 0"].dtype == torch.float32
    assert errors["output 0"] < cases.FP32_TOLERANCE
    assert max(errors.values()) < cases.BF16_TOLERANCE


@pytest.mark.parametrize("backend", FAST)
def test_the_loss_is_the_same_without_gradients(backend):
    small = case("l2", "shared", "sigmoid", **TINY)
    given = cases.make_inputs(small, DEVICE)
    with torch.no_grad():
        plain = small.call(given, backend, "fp32")
    assert plain == small.call(given, backend, "fp32")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("form", ["dot", "l2-normals", "l1-normals"])
@pytest.mark.parametrize(
    ("mode", "entities"),
    # As the table grows, the torch backend turns from a product to gathering per-query negatives.
    [*((mode, 30) for mode in MODES), ("per-query", 700)],
)
@pytest.mark.parametrize("backend", [CPU, "torch"])
def test_chunks_add_up(backend, mode, entities, form, precision, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_NUMBERS", 2000)
    monkeypatch.setattr(cpu, "CHUNK_SCORES", 1)
    cases.check(
        case(form, mode, "softmax", batch=170, entities=entities, width=7, negatives=11),
        backend,
        precision,
        DEVICE,
    )


@pytest.mark.parametrize(
    ("tile", "multiprocessors", "mode", "batch", "entities"),
    [
        ((128, 128, 32, 8), 132, "1vsall", 130, 200),
        ((16, 16, 16, 4), 132, "kvsall", 3, 530),
        ((16, 16, 16, 4), 1, "kvsall", 3, 150),
        ((1, 64, 64, 4), 132, "per-query", 9, 6),
    ],
    ids=["largest tile", "many splits", "many blocks a split", "bf16 copy of the table"],
)
def test_triton_paths_that_only_large_problems_choose(
    tile, multiprocessors, mode, batch, entities, monkeypatch
):
    limits = tiling.device_limits(DEVICE)._replace(multiprocessors=multiprocessors)
    monkeypatch.setattr(tiling, "_tile", lambda *_: tile)
    monkeypatch.setattr(forward_pass, "device_limits", lambda _: limits)
    cases.check(
        case("l2", mode, "softmax", batch=batch, entities=entities, width=7, negatives=11),
        "triton",
        "bf16",
        DEVICE,
    )


class LargestTensor(TorchDispatchMode):
    """The most elements that any operation returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max(
            [self.elements, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))]
        )
        return result


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(("form", "mode"), [("dot", "kvsall"), ("l2", "per-query"), ("l1", "per-query")])
def test_neither_all_scores_nor_gathered_candidates_are_stored(form, mode, backend, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_NUMBERS", 1 << 16)
    monkeypatch.setattr(cpu, "CHUNK_SCORES", 1 << 16)
    large = case(form, mode, "softmax", batch=512, entities=2000, width=16, negatives=125)
    given = cases.make_inputs(large, torch.device("cpu") if backend == "torch" else DEVICE)
    with capture(execute=False) if backend == "triton" else torch.enable_grad(), LargestTensor() as largest:
        large.call(given, backend, "fp32").backward()
    assert 0 < largest.elements < 512 * 2000 / 4


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_rival_with_a_bias_of_minus_infinity_adds_nothing(loss, backend):
    queries, entities, targets = Queries(torch.randn(2, 3)), torch.randn(4, 3), torch.arange(2)
    masked, low = (
        score_loss(
            queries, entities, targets, bias=torch.tensor([0, 0, each, 0.0]), loss=loss, backend=backend
        )
        for each in (-math.inf, -1e3)
    )
    assert masked == low


@pytest.mark.parametrize("real", REAL, ids=str)
def test_a_real_step_takes_at_most_five_launches(real):
    given = cases.make_inputs(real, DEVICE)
    leaves, seed = [value for value in given.values() if value.requires_grad], torch.ones((), device=DEVICE)
    with capture(execute=False) as launches:
        torch.autograd.grad(real.call(given, "triton", "bf16"), leaves, seed)
    assert len(launches) <= 5, launches


@pytest.mark.parametrize("mode", ["shared", "per-query"])
def test_triton_clamps_rows_that_are_out_of_range(mode):
    def pushed_out(given):
        return {name: 3 * given[name] - 20 for name in ("targets", "negatives")}

    wild = changed(case("dot", mode, "sigmoid", **TINY), pushed_out)
    clamped = changed(
        wild, lambda given: {name: given[name].clamp(0, 22) for name in ("targets", "negatives")}
    )
    torch.testing.assert_close(*(cases.run(each, "triton", "fp32", DEVICE) for each in (wild, clamped)))


@pytest.mark.parametrize("row", [-1, 10**9])
@pytest.mark.parametrize("shape", [(1,), (1, 1)], ids=["shared", "per-query"])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_rows_that_are_out_of_range_are_refused_on_a_cpu(backend, shape, row):
    queries, negatives = Queries(torch.ones(1, 3)), torch.full(shape, row)
    with pytest.raises(IndexError):
        score_loss(queries, torch.ones(99, 3), torch.arange(1), negatives=negatives, backend=backend)


def test_triton_reads_rows_past_two_billion_elements(tmp_path):
    rows, width = 2**25 + 2, 64
    if DEVICE.type == "cpu":  # a sparse file takes neither memory nor disk
        table = torch.from_file(str(tmp_path / "table"), True, rows * width, dtype=torch.float16)
    else:
        table = torch.empty(rows * width, dtype=torch.float16, device=DEVICE)
    table = table.view(rows, width)
    table[-2:] = torch.randn(2, width)
    queries = Queries(0.1 * torch.randn(1, width, device=DEVICE))
    actual = score_loss(queries, table, ids(rows - 1), negatives=ids(rows - 2), backend="triton")
    torch.testing.assert_close(
        actual, score_loss(queries, table[-2:], ids(1), negatives=ids(0), backend="reference")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": Queries(torch.ones(2, 3), "cosine")}, "metric must be"),
        ({"queries": Queries(torch.ones(2, 3), "dot", torch.ones(2, 3))}, "normals need"),
        ({"queries": Queries(torch.ones(3))}, r"must be \[B, d\]"),
        ({"entities": torch.ones(5, 4)}, r"entities must have shape \[5, 3\]"),
        ({"entities": torch.ones(0, 3)}, "at least one entity"),
        ({"entities": torch.ones(5, 3, device="meta")}, "must be on cpu"),
        ({"bias": torch.ones(4)}, "bias must have shape"),
        ({"targets": torch.ones(2)}, "targets must be int64"),
        ({"targets": None}, "`known` must give the positives"),
        ({"targets": None, "negatives": torch.arange(3)}, "need targets"),
        ({"negatives": torch.ones(3, 4).long()}, r"negatives must have shape \[2, 4\]"),
        ({"negatives": torch.tensor(1)}, r"must be \[X\] or \[B, X\]"),
        ({"known": KnownAnswers(*[torch.arange(3)] * 3)}, "known.starts must have shape"),
        ({"entity_ids": torch.arange(5)}, "whole table"),
        ({"loss": "hinge"}, "loss must be"),
        ({"smoothing": 1.5}, "smoothing must be"),
        ({"precision": "fp16"}, "precision must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {
        "queries": Queries(torch.ones(2, 3)),
        "entities": torch.ones(5, 3),
        "targets": torch.arange(2),
    }
    with pytest.raises(ValueError, match=message):
        score_loss(**arguments | change)
