"""Things that users' own models do, which the fused step must not get in the way of."""

import pytest
import torch
from torch import nn

import fastkge
from fastkge_kernels import Queries
from tests.harness.graphs import SMALL_SDFORMER, ring, umls

QUICK = {"max_steps": 3, "evaluate": False, "device": "cpu", "negatives": 10, "validate_every": 0}


def test_a_subclass_that_uses_a_multiplied_weight_itself_trains_it_in_bf16():
    class Direct(fastkge.SDFormer):
        def encode(self, entity, relation):
            return Queries(self.projection(torch.cat([entity, relation], 1)))

    settings = SMALL_SDFORMER | QUICK | {"convolution": False, "weight_decay": 0}
    rounded, exact = (
        fastkge.train(ring(), model=Direct, precision=each, **settings) for each in ("bf16", "fp32")
    )
    torch.manual_seed(0)
    start = Direct(24, 4, **rounded.settings.model_dump()).projection.weight
    moves = [(run.model.projection.weight - start).norm().item() for run in (rounded, exact)]
    assert moves[0] == pytest.approx(moves[1], rel=0.05)
    assert moves[1] > 0


def test_a_compiled_encoder_trains_as_an_eager_one():
    class Compiled(fastkge.DistMult):
        encode = torch.compile(fastkge.DistMult.encode, backend="aot_eager", fullgraph=True)

    settings = QUICK | {"dim": 512, "batch_size": 128, "query_drop": 0}
    losses = [
        fastkge.train(umls(), model=model, **settings).result["loss"]
        for model in (Compiled, fastkge.DistMult)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_rows_changed_in_place_and_a_strided_parameter_train_as_plain_ones():
    def model(awkward):
        class Turned(fastkge.BilinearModel):
            def __init__(self, *sizes, **settings):
                super().__init__(*sizes, **settings)
                turn = torch.randn(8, 8).T
                self.turn = nn.Parameter(turn if awkward else turn.contiguous())

            def combine(self, entity, relation):
                return (entity @ self.turn) * (relation.mul_(2) if awkward else 2 * relation)

        return Turned

    weights = [
        fastkge.train(ring(), model=model(each), dim=8, **QUICK).model.state_dict() for each in (True, False)
    ]
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_rows_keep_the_models_dtype_and_ids_may_be_int32(dtype):
    model = fastkge.DistMult(5, 2, dim=4).to(dtype)
    assert torch.equal(model.embed(torch.tensor([3, 1], dtype=torch.int32)), model.entities.rows[[3, 1]])
    assert model.relation_rows(torch.tensor([0])).dtype == dtype
