import pytest
import torch

import fastkge
from fastkge.presets import PRESETS
from tests.harness.graphs import MODELS, SMALL_SDFORMER, build, ring

FB15K_237, WN18RR = (14_541, 237), (40_943, 11)


def parameters(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(
    ("graph", "sizes", "table_6"), [("fb15k-237", FB15K_237, 9.11e6), ("wn18rr", WN18RR, 16.30e6)]
)
def test_sdformer_has_the_papers_parameter_count(graph, sizes, table_6):
    model = fastkge.SDFormer(*sizes, **PRESETS[f"sdformer-paper-{graph}"])
    assert parameters(model) == pytest.approx(table_6, rel=0.01)


@pytest.mark.parametrize(
    ("model", "table_v"), [(fastkge.TransE, 661_044), (fastkge.TransH, 666_676), (fastkge.ComplEx, 1_321_764)]
)
def test_lifted_models_have_the_papers_parameter_count(model, table_v):
    built = model(*WN18RR, lift=16, reciprocal=False)
    assert parameters(built) == table_v
    assert parameters(built.entities.filters) == 324


@pytest.mark.parametrize(
    "variant",
    [
        {"tokens": 1},
        {"layers": 0},
        {"convolution": False},
        {"kernel_sizes": "2x4"},
        {"tokens": 16, "heads": 2},
        {"dim": 200, "tokens": 2, "image_height": 16},
        {"splicing": "chequer"},
    ],
    ids=str,
)
def test_every_parameter_of_an_sdformer_variant_gets_a_gradient(variant):
    model = fastkge.SDFormer(30, 3, **SMALL_SDFORMER | variant)
    model.loss(torch.randint(3, (9, 3)), torch.randint(30, (7,))).backward()
    for name, weight in model.named_parameters():
        assert not weight.numel() or (weight.grad.isfinite().all() and weight.grad.any()), name


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_against_all_entities_is_the_cross_entropy_of_the_scores(name):
    model = build(MODELS[name], ring()).eval()
    triples = torch.from_numpy(ring().train[:11])
    expected = torch.nn.functional.cross_entropy(
        model.scores(triples[:, 0], triples[:, 1]), triples[:, 2].long()
    )
    torch.testing.assert_close(model.loss(triples), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_shared_negatives_give_the_loss_of_the_same_negatives_for_each_query(name):
    model = build(MODELS[name], ring()).eval()
    triples, negatives = torch.from_numpy(ring().train[:11]), torch.randint(24, (9,))
    expected = model.loss(triples, negatives.expand(11, -1))
    torch.testing.assert_close(model.loss(triples, negatives), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("sdformer")])
def test_a_derived_inverse_scores_a_triple_alike_from_both_ends(name):
    model = build(MODELS[name] | {"reciprocal": False}, ring()).eval()
    entities, relation = torch.arange(24), torch.full([24], 2)
    torch.testing.assert_close(
        model.scores(entities, relation), model.scores(entities, relation + 4).T, rtol=1e-4, atol=1e-4
    )


def test_shared_negatives_lift_only_the_rows_that_they_touch():
    model = fastkge.DistMult(10_000, 2, lift=16)
    lifted = []
    model.entities.register_forward_hook(lambda table, args, rows: lifted.append(len(rows)))
    model.loss(torch.ones(5, 3, dtype=torch.int64), torch.arange(7))
    assert lifted == [5 + 5 + 7]


@pytest.mark.parametrize(
    ("triple", "negative", "culprit"),
    [
        ([5, 0, 0], 0, "heads"),
        ([0, 0, -1], 0, "tails"),
        ([0, 4, 0], 0, "relations"),
        ([0, 0, 0], 5, "negatives"),
    ],
)
def test_an_id_out_of_range_is_refused(triple, negative, culprit):
    with pytest.raises(fastkge.UserError, match=f"{culprit}.* must be ids from 0 to"):
        fastkge.DistMult(5, 2).loss(torch.tensor([triple]), torch.tensor([negative]))


def test_a_model_traces_as_one_graph():
    model = build(MODELS["sdformer"], ring()).eval()
    triples, negatives = torch.from_numpy(ring().train[:11]), torch.randint(24, (9,))
    compiled = torch.compile(model.loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(triples, negatives), model.loss(triples, negatives))


@pytest.mark.parametrize("negatives", [None, torch.arange(3)], ids=["all", "shared"])
@pytest.mark.parametrize(("model", "row"), [(fastkge.DistMult, [-5.0]), (fastkge.ComplEx, [3.0, -4.0])])
def test_n3_adds_the_cubed_moduli_of_head_relation_and_tail(model, row, negatives):
    losses = []
    for n3 in (0.0, 0.5):
        built = model(3, 1, dim=1, n3=n3, precision="fp32").requires_grad_(False)
        built.entities.rows[:] = torch.tensor([[1.0], [0.0], [2.0]]) * torch.tensor(row)
        built.relations[:] = torch.tensor(row) / 5
        losses.append(built.loss(torch.tensor([[0, 0, 2], [0, 1, 2]]), negatives))
    assert losses[1] - losses[0] == pytest.approx(0.5 * (5**3 + 1 + 10**3))


@pytest.mark.parametrize("method", ["combine", "encode", "cubed_norm"])
def test_a_method_that_a_subclass_changes_is_not_bypassed_by_the_fused_kernel(method):
    def doubled(self, *rows):
        found = getattr(fastkge.ComplEx, method)(self, *rows)
        return found._replace(vectors=2 * found.vectors) if method == "encode" else 2 * found

    def loss(model, n3, relation_gain=1):
        torch.manual_seed(0)
        built = model(9, 2, dim=4, n3=n3, precision="fp32").requires_grad_(False)
        built.relations *= relation_gain
        return built.loss(torch.tensor([[0, 1, 2], [3, 0, 8]]), torch.arange(5))

    plain = loss(fastkge.ComplEx, 0)
    penalty = loss(fastkge.ComplEx, 0.5) - plain
    expected = plain + 2 * penalty if method == "cubed_norm" else loss(fastkge.ComplEx, 0, 2) + penalty
    torch.testing.assert_close(loss(type("Mine", (fastkge.ComplEx,), {method: doubled}), 0.5), expected)


@pytest.mark.parametrize("name", ["sdformer", "complex-lifted"])
def test_a_training_loss_traces_as_one_graph_with_its_dropout(name):
    triples, negatives, results = torch.from_numpy(ring().train[:11]), torch.randint(24, (9,)), []
    for compiled in (False, True):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = build(MODELS[name] | ({} if name == "sdformer" else {"query_drop": 0.2, "n3": 0.1}), ring())
        loss = (torch.compile(model.loss, fullgraph=True, backend="aot_eager") if compiled else model.loss)(
            triples, negatives
        )
        results.append(
            (loss, torch.autograd.grad(loss, list(model.parameters())), dict(model.named_buffers()))
        )
    torch.testing.assert_close(*results)
