import dataclasses
import itertools
import json
import re

import pydantic
import pytest
import torch

from fastkge_kernels import LiftPlan, init_lift_weights, lift, plan_lift
from tests.harness.capture import capture
from tests.harness.devices import DEVICE, FAST

PAPER = plan_lift(16, 512)
VARIANTS = list(itertools.product([4, 16, 64, 256], [128, 256, 512, 1024], [1, 2, 3, 4], ["conv", "linear"]))


def leaves(plan, count):
    tensors = [0.3 * torch.randn(count, plan.input_width), *init_lift_weights(plan)]
    rows, *weights = [tensor.to(DEVICE).requires_grad_() for tensor in tensors]
    return rows, weights


def test_the_default_is_the_papers_network():
    weights = init_lift_weights(PAPER)
    assert [tuple(weight.shape) for weight in weights] == [(1, 4, 3, 3), (4, 8, 3, 3)]
    assert sum(weight.numel() for weight in weights) == 324


def test_every_variant_has_its_widths_and_neither_vanishes_nor_saturates():
    for variant in VARIANTS:
        plan = plan_lift(*variant)
        assert (plan.input_width, plan.output_width, len(plan.layers)) == variant[:3]
        lifted = lift(0.3 * torch.randn(16, variant[0]), init_lift_weights(plan), plan, backend="reference")
        assert 0.1 < lifted.std() < 0.4, variant


def test_a_plan_survives_json():
    text = json.dumps(dataclasses.asdict(PAPER))
    assert pydantic.TypeAdapter(LiftPlan).validate_json(text) == PAPER


@pytest.mark.parametrize("widths", [(15, 512), (16, 127), (2, 3), (16, 8)])
def test_an_impossible_pair_lists_near_ones_that_build(widths):
    with pytest.raises(ValueError, match="Near pairs") as error:
        plan_lift(*widths)
    pairs = re.findall(r"(\d+) to (\d+)", str(error.value).split("Near pairs")[1])
    assert pairs
    for narrow, wide in pairs:
        assert plan_lift(int(narrow), int(wide)).output_width == int(wide)


def test_the_reference_stamps_each_filter_at_each_cell():
    rows, weights = leaves(PAPER, 1)
    maps = rows.view(1, 4, 4)
    for weight in weights:
        side = maps.shape[1]
        total = maps.new_zeros(weight.shape[1], side + 2, side + 2)
        for channel, y, x in itertools.product(range(len(maps)), range(side), range(side)):
            total[:, y : y + 3, x : x + 3] += maps[channel, y, x] * weight[channel]
        maps = total.tanh()
    lifted = lift(rows.double(), weights, PAPER, backend="reference")
    torch.testing.assert_close(lifted.float(), maps.view(1, 512))


def test_the_reference_of_a_linear_plan_is_fully_connected():
    plan = plan_lift(5, 40, kind="linear")
    rows, (first, second) = leaves(plan, 3)
    expected = ((rows @ first[:, :, 0, 0]).tanh() @ second[:, :, 0, 0]).tanh()
    torch.testing.assert_close(
        lift(rows.double(), [first, second], plan, backend="reference").float(), expected
    )


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("plan", [PAPER, plan_lift(4, 36, layers=3)], ids=["fused", "by-layer"])
def test_inference_and_autocast_give_the_training_numbers(plan, backend):
    rows, weights = leaves(plan, 20)
    expected = lift(rows, weights, plan, backend=backend)
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(lift(rows, weights, plan, backend=backend), expected)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rows_are_lifted_in_float32(dtype, backend):
    rows, weights = leaves(PAPER, 3)
    rows = rows.detach().to(dtype).requires_grad_()
    results = []
    for source in (rows, rows.float()):
        lifted = lift(source, weights, PAPER, backend=backend)
        results.append((lifted, *torch.autograd.grad(lifted.sum(), [rows, *weights])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bad", [-1, 3])
def test_the_cpu_backend_refuses_an_id_out_of_range(bad):
    with pytest.raises(IndexError, match="ids must be from 0 to 2"):
        lift(torch.zeros(3, 16), init_lift_weights(PAPER), PAPER, torch.tensor([0, bad]))


@pytest.mark.parametrize("backend", FAST)
def test_no_ids_give_no_rows_and_zero_gradients(backend):
    rows, weights = leaves(PAPER, 3)
    lifted = lift(rows, weights, PAPER, torch.zeros(0, dtype=torch.int64, device=DEVICE), backend=backend)
    assert lifted.shape == (0, 512)
    assert not any(grad.any() for grad in torch.autograd.grad(lifted.sum(), [rows, *weights]))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("backend", FAST)
def test_huge_rows_saturate(backend):
    rows, weights = leaves(PAPER, 3)
    lifted = lift(1e30 * rows, weights, PAPER, backend=backend)
    torch.testing.assert_close(
        lifted, lift(1e30 * rows.double(), weights, PAPER, backend="reference").float()
    )


@pytest.mark.parametrize("plan", [PAPER, plan_lift(4, 36, layers=3)], ids=["fused", "by-layer"])
def test_triton_gives_nan_for_an_id_out_of_range(plan):
    rows, weights = leaves(plan, 3)
    lifted = lift(rows, weights, plan, torch.tensor([-1, 2, 3, 1 << 40], device=DEVICE), backend="triton")
    assert lifted.isnan().all(1).tolist() == [True, False, True, True]


def test_triton_reads_rows_beyond_int32_offsets():
    rows, weights = leaves(PAPER, 3)
    # Only the pages that hold the three rows are ever touched.
    far = torch.empty((1 << 31) + 16, dtype=torch.bfloat16, device=DEVICE).as_strided((3, 16), (1 << 30, 1))
    far.copy_(rows.detach())
    expected = lift(far.contiguous(), weights, PAPER, backend="triton")
    assert torch.equal(lift(far, weights, PAPER, backend="triton"), expected)


def test_the_papers_network_takes_two_launches_forward_and_four_backward():
    rows, weights = leaves(PAPER, 9)
    ids, grad = torch.arange(4, device=DEVICE), torch.ones(4, 512, device=DEVICE)
    with capture(execute=False) as forward:
        lifted = lift(rows, weights, PAPER, ids, backend="triton", precision="bf16")
    with capture(execute=False) as backward:
        torch.autograd.grad(lifted, [rows, *weights], grad)
    assert forward == ["triton:lift_spread_filters", "triton:lift_two_layers"]
    assert len(backward) == 4


def test_an_onnx_export_holds_the_filters_and_not_the_wide_table():
    onnx = pytest.importorskip("onnx")

    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = torch.nn.Parameter(torch.randn(600, 16))
            self.weights = torch.nn.ParameterList(init_lift_weights(PAPER))

        def forward(self, ids):
            return lift(self.rows, self.weights, PAPER, ids) @ lift(self.rows, self.weights, PAPER).T

    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.onnx.export(Scorer().eval(), (torch.arange(3),), dynamic_shapes=shapes, verbose=False)
    graph = program.model_proto.graph
    assert sum(onnx.numpy_helper.to_array(tensor).size for tensor in graph.initializer) < 600 * 16 + 400


def test_bad_arguments_are_named():
    rows, weights = leaves(PAPER, 3)
    with pytest.raises(ValueError, match=r"rows must be \[N, 16\]"):
        lift(rows[:, :8], weights, PAPER)
    with pytest.raises(ValueError, match=r"weights\[0\] must have shape"):
        lift(rows, weights[::-1], PAPER)
    with pytest.raises(ValueError, match="ids must be int64"):
        lift(rows, weights, PAPER, rows[0])
    with pytest.raises(ValueError, match="1 to 8 layers"):
        plan_lift(16, 512, layers=0)
    with pytest.raises(ValueError, match="cannot shrink"):
        LiftPlan((1, 2), (4, 3))
