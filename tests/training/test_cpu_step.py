"""What a step on the cpu backend does, and does not do, between its kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastkge
from fastkge.training.step import Step
from fastkge_kernels import running_seconds
from fastkge_kernels.common.compiling import compiling
from tests.harness.cases import BF16_TOLERANCE, INT16_TOLERANCE, relative_errors
from tests.harness.graphs import MODELS, build, random_graph, ring, umls, whole_gradients

WIDE = {"dim": 128, "batch_size": 96, "negatives": 100, "device": "cpu"}
RECIPES = {
    "sdformer": MODELS["sdformer"] | WIDE | {"mask_known": True},
    "sdformer-per-query": MODELS["sdformer"] | WIDE | {"candidates": "per-query", "negatives": 20},
    "complex-n3": MODELS["complex"] | WIDE | {"n3": 0.1, "query_drop": 0.1},
    "transh": {"model": "transh"} | WIDE,
    "distmult-by-rows": {"model": "distmult", "row_updates": True} | WIDE,
    "distmult-lifted": MODELS["distmult-lifted"] | WIDE,
}


def begun(settings, graph):
    torch.manual_seed(0)
    step = Step(build(settings, graph), graph)
    step.begin_epoch(0, 100)
    return step


class LargeCalls(TorchDispatchMode):
    """The PyTorch calls that write at least `size` floats."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [
            each.numel() for each in tree_leaves(result) if torch.is_tensor(each) and each.is_floating_point()
        ]
        if not func.is_view and max(sizes, default=0) >= self.size:
            self.names.add(func.overloadpacket.__name__)
        return result


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16"])
@pytest.mark.parametrize("name", RECIPES)
def test_no_cast_fill_or_table_sized_sum_is_a_pass_of_its_own(name, precision):
    step = begun(RECIPES[name] | {"precision": precision}, random_graph(3000, 100, 500, 5))
    step()
    with LargeCalls(96 * 100) as large:
        step()
    products = {"addmm", "_linear_pointwise"} | ({"copy_", "add_", "clone"} if precision == "fp32" else set())
    joins = {"cat"} if "lifted" in name else {"sum"} if "sdformer" in name else set()  # pieces; threads' sums
    assert large.names <= {"empty", "set_", "resize_"} | products | joins


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", INT16_TOLERANCE), ("bf16", BF16_TOLERANCE)])
@pytest.mark.parametrize("name", ["complex-n3", "transh", "distmult-lifted"])
def test_a_rounded_step_gives_the_references_gradients(name, precision, tolerance):
    results = []
    for how in ({"precision": precision}, {"backend": "reference", "precision": "fp32"}):
        step = begun(RECIPES[name] | how, umls())
        step()
        results.append(
            {"loss": step.loss} | {f"grad {key}": each for key, each in whole_gradients(step).items()}
        )
    assert max(relative_errors(*results).values()) < tolerance


def test_adam_keeps_the_bf16_weight_that_the_next_step_multiplies_also_after_a_restore():
    step = begun(RECIPES["sdformer"] | {"precision": "bf16", "lr": 0.1}, umls())
    weight, start = step.model.projection.weight, {name: each.clone() for name, each in step.state().items()}
    step()
    assert not torch.equal(weight, start["model.projection.weight"])
    assert torch.equal(step.optimizer.rounded["projection.weight"], weight.bfloat16())
    step.restore(start)
    assert torch.equal(step.optimizer.rounded["projection.weight"], weight.bfloat16())
    assert not step.model.stand_ins


def test_later_steps_take_no_new_buffers():
    step = begun(RECIPES["sdformer"] | {"batch_size": 512}, umls())
    step()
    step()
    blocks = set(step.buffers._blocks)
    step()
    assert blocks == set(step.buffers._blocks) != set()


def test_compiling_counts_toward_neither_the_seconds_nor_the_schedule(monkeypatch):
    clock, rates, run = [0.0], [], Step.run

    def slow_start(step):
        with compiling():
            clock[0] += 0 if rates else 500
        clock[0] += 1
        rates.append(step.optimizer._schedule[int(step.position), 0].item())
        run(step)

    monkeypatch.setattr(Step, "run", slow_start)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr("fastkge_kernels.common.compiling._spent.seconds", 0.0, raising=False)
    settings = {"model": "complex", "dim": 8, "batch_size": 32, "lr": 0.01, "epochs": 1000, "patience": 0}
    result = fastkge.train(ring(), **settings, time_limit=100, device="cpu").result
    assert (len(rates), result["train_seconds"], running_seconds()) == (100, 100, 100)
    assert max(rates) == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"backend": "torch", "precision": "int16"}, "needs the cpu backend"),
        ({"backend": "cpu", "device": "meta"}, "runs on CPU tensors"),
    ],
)
def test_an_impossible_backend_is_refused_before_the_data_is_read(how, message):
    with pytest.raises(fastkge.UserError, match=message):
        fastkge.train(lambda: pytest.fail("read"), **how)
