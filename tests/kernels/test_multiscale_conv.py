from dataclasses import replace
from itertools import product
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastkge_kernels import ConvLayout, Splicing, init_conv_weight, multiscale_conv
from fastkge_kernels.common.batch_norm import BatchNorm
from fastkge_kernels.ops.multiscale_conv.reference import splice
from tests.harness import cases
from tests.harness.capture import capture
from tests.harness.devices import ALL, DEVICE, FAST
from tests.kernels.cases.multiscale_conv import DEFAULT, ODD, REAL, case
from tests.kernels.cases.projection import take_norm


def numbered_image(layout):
    """The image whose entity holds 0 to d − 1, and whose relation holds d to 2d − 1."""
    return splice(torch.arange(2 * layout.dim).view(1, 2 * layout.tokens, -1), layout)[0]


def test_stack_and_alternate_place_tokens_as_the_paper_draws_them():
    stack, alternate = numbered_image(ConvLayout(4, 2, "stack-alternate", ((1, 1),), 1, height=4)).tolist()
    assert stack == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert alternate == [[0, 1], [4, 5], [2, 3], [6, 7]]


@pytest.mark.parametrize("dim", [8, 128, 200, 256])
def test_chequer_keeps_every_value_and_no_neighbours_share_an_embedding(dim):
    (image,) = numbered_image(ConvLayout(dim, 2, "chequer", ((1, 1),), 1))
    relation = image >= dim
    assert (relation[1:] != relation[:-1]).all()
    assert (relation[:, 1:] != relation[:, :-1]).all()
    assert image[~relation].tolist() + image[relation].tolist() == list(range(2 * dim))


def test_default_layout_has_the_papers_sizes():
    assert (DEFAULT.channels, DEFAULT.maps, DEFAULT.features) == (2, 48, 19_824)
    assert init_conv_weight(DEFAULT).numel() == 16 * 2 * (9 + 8 + 9)


def test_reference_equals_a_convolution_written_cell_by_cell():
    example = case("", 3, ODD)
    inputs, fresh = (cases.make_inputs(example, "cpu", double=True) for _ in range(2))
    features, _, _, map_mean, map_var = example.call(inputs, "reference", "fp32")

    def module(kind, name):
        norm = take_norm(name, fresh)
        layer = kind(len(norm.weight)).double()
        layer.load_state_dict(norm._asdict(), strict=False)
        return layer

    image = module(nn.BatchNorm2d, "image")(splice(fresh["tokens"], ODD)) * fresh["image keep"] / 0.8
    expected = []
    for index, (height, width) in enumerate(ODD.kernel_sizes):
        norm, maps = module(nn.BatchNorm1d, "map"), slice(index * ODD.filters, (index + 1) * ODD.filters)
        corners = product(range(ODD.height - height + 1), range(ODD.width - width + 1))
        patches = torch.stack([image[:, :, i : i + height, j : j + width].flatten(1) for i, j in corners], 2)
        convolved = fresh["weight"][ODD.scales[index].taps].T @ patches
        normed = norm(convolved.repeat(1, len(ODD.kernel_sizes), 1))
        expected.append((normed.relu() * fresh["map keep"][..., None] / 0.7)[:, maps].mT.flatten(1))
        torch.testing.assert_close(map_mean[maps], norm.running_mean[maps])
        torch.testing.assert_close(map_var[maps], norm.running_var[maps])
    torch.testing.assert_close(features, torch.cat(expected, 1))


@given(
    splicing=st.sampled_from(get_args(Splicing)),
    tokens=st.sampled_from([1, 2, 3, 6]),
    height=st.sampled_from([3, 4, 6]),
    sizes=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 6)), min_size=1, max_size=3),
    filters=st.integers(1, 5),
    training=st.booleans(),
)
def test_cpu_backend_matches_on_any_layout(splicing, tokens, height, sizes, filters, training):
    layout = ConvLayout(18, tokens, splicing, tuple(sizes), filters, height)
    cases.check(case("", 6, layout, training), "cpu", "fp32", torch.device("cpu"))


@pytest.mark.parametrize("backend", FAST)
def test_a_kernel_may_be_as_large_as_the_image(backend):
    cases.check(case("", 9, ConvLayout(10, 5, "alternate", ((4, 5),), 1, 4)), backend, "fp32", DEVICE)


@pytest.mark.parametrize("backend", ALL)
def test_an_empty_batch_gives_no_rows_and_leaves_the_running_statistics(backend):
    example = case("", 0, ODD)
    inputs, fresh = (cases.make_inputs(example, DEVICE) for _ in range(2))
    features = example.call(inputs, backend, "fp32")[0]
    assert features.shape == (0, ODD.features)
    assert not cases.backward([features], inputs)["grad weight"].any()
    torch.testing.assert_close(inputs, fresh)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_half_tokens_give_the_same_features_inside_and_outside_autocast(backend, precision, dtype):
    example, results = case("", 2, replace(ODD, kernel_sizes=((2, 2),))), []
    for enabled in (False, True):
        inputs = cases.make_inputs(example, DEVICE)
        inputs["tokens"] = inputs["tokens"].half()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled):
            results.append(example.call(inputs, backend, precision)[0])
    assert results[0].dtype == dtype
    assert torch.equal(*results)


def test_triton_backend_launches_five_kernels_each_way():
    inputs = cases.make_inputs(REAL[0], DEVICE)
    with capture(execute=False) as forward:
        features = REAL[0].call(inputs, "triton", "bf16")[0]
    gradient = torch.empty_like(features)
    with capture(execute=False) as backward:
        torch.autograd.grad(features, inputs["tokens"], gradient)
    assert len(forward) == len(backward) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": 3}, "tokens must divide dim"),
        ({"height": 5}, "height must divide"),
        ({"splicing": "weave"}, "one of stack, alternate"),
        ({"kernel_sizes": ()}, "at least one"),
        ({"kernel_sizes": ((17, 1),)}, r"to the image's \(16, 32\)"),
        ({"kernel_sizes": ((1, 0),)}, r"from \(1, 1\)"),
        ({"filters": 0}, "filters must be at least 1"),
    ],
)
def test_a_bad_layout_says_what_is_allowed(change, message):
    with pytest.raises(ValueError, match=message):
        replace(DEFAULT, **change)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("tokens", lambda x: x.flatten(1), r"tokens must have shape \[2, 6, 5\]"),
        ("tokens", lambda x: x.long(), "tokens must be floating point"),
        ("weight", lambda x: x.T, "weight must have shape"),
        ("weight", lambda x: x.to("meta"), "weight must be on"),
        ("map running_var", lambda x: x[1:], "map_norm must have shape"),
        ("map keep", lambda x: x.float(), "map_dropout must be bool"),
    ],
)
def test_a_bad_tensor_is_named(name, spoil, message):
    example = case("", 2, ODD)
    inputs = cases.make_inputs(example, DEVICE)
    with pytest.raises(ValueError, match=message):
        example.call(inputs | {name: spoil(inputs[name])}, "triton", "fp32")


@pytest.mark.parametrize(
    ("batch", "size", "message"), [(1, (16, 32), "more than one value"), (2, (12, 12), "at most 256 weights")]
)
def test_what_cannot_be_computed_is_refused(batch, size, message):
    layout = replace(DEFAULT, kernel_sizes=(size,))
    tokens, weight = torch.randn(batch, 8, 64, device=DEVICE), init_conv_weight(layout).to(DEVICE)
    norms = [BatchNorm(*torch.ones(4, channels, device=DEVICE)) for channels in (2, 16)]
    with pytest.raises(ValueError, match=message):
        multiscale_conv(tokens, weight, *norms, layout, training=True, backend="triton")
