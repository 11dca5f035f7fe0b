import pytest
import torch
from torch import nn

from fastkge_kernels.ops.projection.triton.product import multiply
from tests.harness import cases
from tests.harness.capture import capture
from tests.harness.devices import ALL, DEVICE, FAST
from tests.kernels.cases.projection import REAL, case, take_norm


@pytest.mark.parametrize("training", [True, False])
def test_reference_equals_the_stock_modules(training):
    example = case("", 6, 10, 4, training)
    inputs = cases.make_inputs(example, "cpu", double=True)
    norm = nn.BatchNorm1d(4).double().train(training)
    norm.load_state_dict(take_norm("norm", inputs)._asdict(), strict=False)
    expected = norm((inputs["features"] @ inputs["weight"].T + inputs["bias"]) * inputs["keep"] / 0.7).relu()
    actual = example.call(inputs, "reference", "fp32")
    torch.testing.assert_close(actual, (expected, norm.running_mean, norm.running_var))


@pytest.mark.parametrize("backend", FAST)
def test_statistics_survive_a_mean_a_thousand_times_the_deviation(backend):
    example = case("", 70, 24, 6, dropout=False, mean=600.0)
    expected = cases.run(example, "reference", "fp32", DEVICE, double=True)
    errors = cases.relative_errors(cases.run(example, backend, "fp32", DEVICE), expected)
    # float32 holds the values to 1e-4 of their deviation. E[x²] − E[x]² would be off by a tenth.
    assert max(errors["output 0"], errors["output 2"], errors["grad weight"]) < 1e-3


@pytest.mark.parametrize("backend", ALL)
def test_an_empty_batch_gives_no_rows_and_leaves_the_running_statistics(backend):
    example = case("", 0, 10, 4)
    inputs, fresh = (cases.make_inputs(example, DEVICE) for _ in range(2))
    assert example.call(inputs, backend, "fp32")[0].shape == (0, 4)
    torch.testing.assert_close(inputs, fresh)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_half_features_give_the_same_float32_queries_inside_and_outside_autocast(backend, precision):
    example = case("", 20, 10, 4)
    plain, under_autocast = (cases.make_inputs(example, DEVICE) for _ in range(2))
    expected = example.call(plain, backend, precision)[0]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = example.call(under_autocast | {"features": plain["features"].half()}, backend, precision)[0]
    assert actual.dtype == torch.float32
    assert torch.equal(actual, expected)


def test_triton_backend_launches_three_kernels_forward_and_four_backward():
    inputs = cases.make_inputs(REAL[0], DEVICE)
    inputs["features"] = inputs["features"].detach().bfloat16().requires_grad_()
    with capture(execute=False) as forward:
        queries = REAL[0].call(inputs, "triton", "bf16")[0]
    gradient = torch.empty_like(queries)
    with capture(execute=False) as backward:
        torch.autograd.grad(queries, inputs["features"], gradient)
    assert (len(forward), len(backward)) == (3, 4)


def test_product_reaches_rows_past_two_to_the_31_elements():
    # Only the touched pages are ever backed by memory.
    rows = torch.empty_strided((3, 16), (1 << 30, 1), dtype=torch.float16, device=DEVICE).normal_()
    weight = torch.randn(5, 16, device=DEVICE)
    actual = multiply(weight, rows.T, torch.float32, bf16=False, transposed=True)
    torch.testing.assert_close(actual, rows.float() @ weight.T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("features", lambda x: x[0], r"features must be \[B, F\]"),
        ("features", lambda x: x[:, 1:], r"features must have shape \[3, 10\]"),
        ("bias", lambda x: x[1:], "bias must have shape"),
        ("keep", lambda x: x.T, "dropout must have shape"),
    ],
)
def test_a_bad_tensor_is_named(name, spoil, message):
    example = case("", 3, 10, 4)
    inputs = cases.make_inputs(example, DEVICE)
    with pytest.raises(ValueError, match=message):
        example.call(inputs | {name: spoil(inputs[name])}, "triton", "fp32")


def test_training_refuses_a_single_row():
    inputs = cases.make_inputs(case("", 1, 10, 4, training=False), DEVICE)
    with pytest.raises(ValueError, match="at least 2"):
        case("", 1, 10, 4).call(inputs, "triton", "fp32")
