import numpy as np
import pytest
import torch

from fastkge.presets import PRESETS
from fastkge.training.batches import Batches
from fastkge.training.gradients import gradient_norm
from fastkge.training.step import Step
from fastkge_export.answers import both_directions
from tests.harness.capture import NotCapturableError, capture
from tests.harness.cases import FP32_TOLERANCE, relative_errors
from tests.harness.devices import DEVICE
from tests.harness.graphs import MODELS, build, random_graph, ring, umls, whole_gradients

SAMPLED = {"batch_size": 9, "negatives": 20, "precision": "fp32", "cuda_graph": False, "label_smoothing": 0.1}
RECIPES = {
    **{name: settings | {"mask_known": True} for name, settings in MODELS.items()},
    "sdformer-per-query": MODELS["sdformer"]
    | {"candidates": "per-query", "loss": "sigmoid", "mask_known": True},
    "sdformer-kvsall": MODELS["sdformer"] | {"candidates": "all", "answers": "all", "loss": "sigmoid"},
    "sdformer-no-attention": MODELS["sdformer"] | {"layers": 0},
    "sdformer-no-convolution": MODELS["sdformer"] | {"convolution": False},
    "complex-lifted-1vsall": MODELS["complex-lifted"] | {"candidates": "all", "query_drop": 0.2},
    "sdformer-rows": MODELS["sdformer"] | {"row_updates": True},
    "complex-lifted-rows": MODELS["complex-lifted"] | {"row_updates": True},
    "complex-n3": MODELS["complex"] | {"n3": 0.5},
}


def first_step(settings, graph, device=DEVICE):
    torch.manual_seed(0)
    step = Step(build(settings, graph).to(device), graph)
    step.begin_epoch(0, 100)
    return step


@pytest.mark.parametrize("name", RECIPES)
def test_all_backends_give_the_same_loss_and_gradients_with_dropout_on(name):
    results, statistics = {}, {}
    backends = ["torch", "triton", *(["cpu"] if DEVICE.type == "cpu" else [])]
    for backend in ("reference", *backends):
        step = first_step(RECIPES[name] | SAMPLED | {"backend": backend}, umls())
        step()
        gradients = {f"grad {name}": gradient for name, gradient in whole_gradients(step).items()}
        results[backend] = {"loss": step.loss, **gradients}
        statistics[backend] = dict(step.model.named_buffers())
    for backend in backends:
        errors = relative_errors(results[backend], results["reference"])
        assert not {name: error for name, error in errors.items() if not error <= FP32_TOLERANCE}, backend
        torch.testing.assert_close(
            statistics[backend], statistics["reference"], rtol=FP32_TOLERANCE, atol=1e-6
        )


@pytest.mark.parametrize("name", RECIPES)
def test_a_triton_step_reads_nothing_back(name):
    step = first_step(RECIPES[name] | SAMPLED | {"backend": "triton"}, ring())
    with capture(execute=False) as launches:
        step()
    assert any(launch.startswith("triton:") for launch in launches)


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), torch.nonzero, torch.unique, lambda x: x[x > 0]])
def test_the_capture_check_refuses_what_a_graph_cannot_hold(read):
    values = torch.ones(3, device=DEVICE)
    with pytest.raises(NotCapturableError), capture():
        read(values)


@pytest.mark.parametrize("candidates", ["per-query", "shared"])
def test_an_sdformer_step_makes_at_most_60_launches(candidates):
    changes = {"candidates": candidates, "backend": "triton", "precision": "bf16", "cuda_graph": False}
    step = first_step(PRESETS["sdformer-paper-fb15k-237"] | changes, random_graph(14_541, 237, 1000, 10))
    with capture(execute=False) as launches:
        step()
    assert len(launches) <= 60, launches


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", ["sdformer", "complex-lifted", "sdformer-rows"])
def test_graphed_steps_train_as_ungraphed_ones_do(name):
    losses = []
    for graphed in (False, True):
        step = first_step(RECIPES[name] | SAMPLED | {"cuda_graph": graphed}, umls())
        losses.append([step() or step.loss.item() for _ in range(10)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_the_update_is_adamws_with_warm_up_decay_and_a_rate_for_entity_rows():
    settings = MODELS["complex"] | SAMPLED | {"lr": 0.1, "entity_lr_factor": 3.0, "warmup": 0.25}
    step, twin = (first_step(settings | {"weight_decay": 0.2}, ring(), "cpu") for _ in range(2))
    step.begin_epoch(0, 8)
    groups = [{"params": [twin.model.relations]}, {"params": [twin.model.entities.rows]}]
    stock = torch.optim.AdamW(groups, weight_decay=0.2)
    for factor in [1 / 2, 1, 6 / 7, 5 / 7, 4 / 7, 3 / 7, 2 / 7, 1 / 7]:
        step()
        for weight, gradient in zip(twin.optimizer.parameters, step.gradients, strict=True):
            weight.grad = gradient.summed(weight)
        stock.param_groups[0]["lr"], stock.param_groups[1]["lr"] = 0.1 * factor, 0.3 * factor
        stock.step()
    torch.testing.assert_close(step.model.state_dict(), twin.model.state_dict())


def test_an_epoch_holds_every_triple_in_both_directions_in_batches_of_one_size():
    graph = ring()
    examples = both_directions(graph.train, 4)
    size = len(examples) - 1  # would leave a last batch of one
    batches = Batches(
        graph, build({"model": "transe", "batch_size": size}, graph).settings, torch.device("cpu")
    )
    batches.shuffle(1)
    drawn = [
        torch.stack(batches.draw(torch.tensor([position]))[:3], 1) for position in range(batches.per_epoch)
    ]
    assert [len(batch) for batch in drawn] == [size, size]
    np.testing.assert_array_equal(np.unique(torch.cat(drawn), axis=0), np.unique(examples, axis=0))


def test_masking_knows_the_answers_of_train_and_no_others():
    graph = umls()
    examples = both_directions(graph.train, len(graph.relations))
    batch = first_step(MODELS["transe"] | {"mask_known": True}, graph, "cpu").batches.draw(torch.tensor([0]))
    for head, relation, start, end in zip(batch.heads, batch.relations, *batch.known[:2], strict=True):
        answers = examples[(examples[:, 0] == int(head)) & (examples[:, 1] == int(relation)), 2]
        assert batch.known.entities[start:end].tolist() == sorted(answers)


@pytest.mark.parametrize("name", ["sdformer", "complex-lifted", "transe"])
def test_a_first_step_by_rows_is_the_dense_one_and_later_steps_leave_other_rows_alone(name):
    def stepped(rows):
        step = first_step(RECIPES[name] | SAMPLED | {"row_updates": rows, "lr": 0.1}, umls(), "cpu")
        step()
        return step

    dense, step = stepped(False), stepped(True)
    table = step.model.entities.rows
    norm = torch.cat([each.flatten() for each in whole_gradients(dense).values()]).norm().item()
    assert gradient_norm(step.optimizer.parameters, step.gradients) == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(table, dense.model.entities.rows, rtol=1e-4, atol=1e-4)
    before = table.detach().clone()
    step()
    touched = step.gradients[list(step.optimizer.named).index("entities.rows")].ids
    assert set((table != before).any(1).nonzero().flatten().tolist()) == set(touched.tolist())


def test_weight_decay_by_rows_shrinks_the_touched_rows_only():
    tables = []
    for decay in (0.0, 0.5):
        settings = {"row_updates": True, "lr": 0.1, "schedule": "constant", "weight_decay": decay}
        step = first_step(MODELS["complex"] | SAMPLED | settings, umls(), "cpu")
        start = step.model.entities.rows.detach().clone()
        step()
        tables.append(step.model.entities.rows.detach())
    touched = step.gradients[list(step.optimizer.named).index("entities.rows")].ids
    shrinkage = torch.zeros_like(start).index_copy_(0, touched, 0.05 * start[touched])
    torch.testing.assert_close(tables[0] - tables[1], shrinkage)
