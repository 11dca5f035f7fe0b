"""The cpu backend's rounded products, its functions, and the screen that ranks rest on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastkge_kernels import KnownAnswers, Queries, draw_dropout_masks, rank, top_k
from fastkge_kernels.common.cpu import maths
from fastkge_kernels.common.cpu.launch import kernel
from fastkge_kernels.common.cpu.pointers import lanes
from fastkge_kernels.common.cpu.products import multiply
from fastkge_kernels.scoring.cpu import scan
from tests.harness import cases
from tests.kernels.cases.rank import FORMS

CPU = torch.device("cpu")


def assert_rounded_product(left, right, found, share):
    lengths = left.double().norm(dim=1)[:, None] * right.double().norm(dim=0)
    assert ((found - left.double() @ right.double()).abs() <= share * lengths).all()


@given(
    rows=st.integers(1, 300), depth=st.sampled_from([1, 2, 5, 17, 31, 33, 511, 513, 1100, 2100]),
    columns=st.integers(1, 300), turned=st.tuples(st.booleans(), st.booleans()), add=st.booleans(),
)  # fmt: skip
def test_int16_products_of_any_shape_and_order_are_right_for_lines_of_any_size(
    rows, depth, columns, turned, add
):
    left, right = (torch.randn(n, depth) * 10 ** (16 * torch.rand(n, 1) - 12) for n in (rows, columns))
    left, right = (
        each.T.contiguous().T if flag else each for each, flag in zip((left, right), turned, strict=True)
    )
    before = (left @ right.T) * add
    with cases.unwritten_memory_as_nan():
        found = multiply(left, right.T, "int16", before.clone() if add else None, add)
    assert_rounded_product(left, right.T, found - before, 2e-4)


def test_int16_sums_do_not_overflow_on_the_worst_lines():
    ones, spike = torch.ones(1024), torch.eye(1024)[0]
    lines = torch.stack(
        [
            ones,
            -ones,
            spike,
            -spike,
            spike + spike.roll(1),
            spike + spike.roll(16),
            ones * (ones.cumsum(0) <= 8),
        ]
    )
    # Equal numbers all round the same way, which is the worst case: half a unit in √512 / 46,300, twice.
    assert_rounded_product(lines, lines.T, multiply(lines, lines.T, "int16"), 5e-4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_line_that_is_not_finite_spoils_only_its_own_products(bad):
    left, right = torch.randn(20, 40), torch.randn(40, 30)
    left[3, 7] = right[9, 21] = bad
    spoiled = (torch.arange(20) == 3)[:, None] | (torch.arange(30) == 21)
    assert torch.equal(~multiply(left, right, "int16").isfinite(), spoiled)


@kernel
def functions(part, out, x, count):
    for at in lanes(count):
        (out + 0 * count)[at], (out + 1 * count)[at] = maths.exp(-abs(x[at])), maths.tanh(x[at])
        (out + 2 * count)[at], (out + 3 * count)[at] = maths.sigmoid_and_softplus(x[at])
        (out + 4 * count)[at], (out + 5 * count)[at] = maths.gelu_and_slope(x[at])


def test_functions_are_right_to_float32_and_keep_nan():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e9, -90, 0, 90, 1e9, torch.nan])])
    found, exact = torch.empty(6, len(x)), x.double().requires_grad_()
    functions[1](found, x, len(x))
    gelu = torch.nn.functional.gelu(exact)
    softplus = torch.logaddexp(exact, torch.zeros(()))
    expected = [
        (-exact.abs()).exp(),
        exact.tanh(),
        exact.sigmoid(),
        softplus,
        gelu,
        *torch.autograd.grad(gelu.sum(), exact),
    ]
    torch.testing.assert_close(found, torch.stack(expected).float(), rtol=5e-7, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("form", [form for form in FORMS if "l1" not in form])
@pytest.mark.parametrize("kind", ["ordinary", "nearly-equal", "far-from-0", "spiky", "tiny", "huge"])
def test_the_screen_changes_no_rank_and_no_best_entity(form, kind, monkeypatch):
    vectors, normals, entities = torch.randn(40, 600), 0.05 * torch.randn(40, 600), torch.randn(700, 600)
    if kind == "nearly-equal":  # rows differ by less than int16 can hold, and some by nothing
        entities = entities[:7].repeat(100, 1) * (
            1 + 2e-5 * torch.randn(700, 600) * (torch.rand(700, 1) > 0.3)
        )
    elif kind == "spiky":
        entities, vectors = entities**9, vectors**9
    elif kind != "ordinary":
        shift, factor = {"far-from-0": (300, 1), "tiny": (0, 1e-18), "huge": (0, 1e17)}[kind]
        entities, vectors = entities * factor + shift, vectors * factor + shift
    queries = Queries(vectors, form.split("-")[0], normals if "normals" in form else None)
    known, targets = (
        KnownAnswers(torch.arange(40), torch.arange(40) + 30, torch.arange(70) * 10),
        torch.randint(700, (40,)),
    )

    def results():
        return rank(queries, entities, targets, known=known), *top_k(queries, entities, 25, known=known)

    screened = results()
    monkeypatch.setattr(scan, "FEW_QUERIES", 40)
    torch.testing.assert_close(screened, results(), rtol=0, atol=0, equal_nan=True)


def test_masks_follow_the_seed_and_their_elements_are_independent():
    def draw(seed):
        torch.manual_seed(seed)
        return draw_dropout_masks([((999, 1024), 0.3), ((5,), 0.0), ((999, 1024), 0.3)], CPU)

    first, none, second = draw(1)
    assert none is None
    assert torch.equal(first.keep, draw(1)[0].keep)
    assert first.keep.float().mean() * first.scale == pytest.approx(1, abs=3e-3)
    centred = (first.keep.flatten().double() - 0.7) / 0.21**0.5
    others = [
        second.keep,
        draw(2)[0].keep,
        *(first.keep.flatten().roll(lag) for lag in (1, 2, 3, 16, 256, 1024, 65536)),
    ]
    for other in others:  # a correlation's deviation is 0.001
        assert abs((centred * (other.flatten().double() - 0.7)).mean() / 0.21**0.5) < 0.005
    assert (first.keep.double().mean(0) - 0.7).std() == pytest.approx((0.21 / 999) ** 0.5, rel=0.1)
