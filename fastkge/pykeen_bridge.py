"""Our ranking for a model that PyKEEN trained."""

from typing import Any

import torch
from torch import Tensor

from fastkge.data import load_graph
from fastkge.devices import resolve_device
from fastkge.errors import UserError
from fastkge.evaluation import evaluating
from fastkge.models import ComplEx, DistMult, Model, TransE, TransH
from fastkge.runs.run import Run
from fastkge_kernels import Queries


class _FreeNormalTransH(TransH):
    """PyKEEN projects with the normal as it is stored, whatever its length."""

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        translation, normal = relation.chunk(2, dim=1)
        vectors = entity - (entity * normal).sum(1, keepdim=True) * normal + translation
        return Queries(vectors, self.settings.distance, normal, self.settings.margin)


_MODELS: dict[str, type[Model]] = {
    "TransE": TransE,
    "TransH": _FreeNormalTransH,
    "DistMult": DistMult,
    "ComplEx": ComplEx,
}


def evaluate_pykeen(
    model: Any, dataset: Any, split: str = "test", *, details: bool = False, device: str = "auto"
) -> dict[str, Any]:
    """`Run.evaluate` for a PyKEEN TransE, TransH, DistMult or ComplEx and the `Dataset` that it learned."""
    if not hasattr(dataset, "testing"):
        raise UserError(
            "give the PyKEEN Dataset, with its own splits: EagerDataset(training, testing, validation)"
        )
    graph = load_graph(dataset)
    ours = _convert(model)
    sizes = len(graph.entities), len(graph.relations)
    if (ours.num_entities, ours.num_relations) != sizes:
        raise UserError(
            f"the model has {ours.num_entities} entities and {ours.num_relations} relations, "
            f"but the dataset has {sizes[0]} and {sizes[1]}"
        )
    return Run(ours.to(resolve_device(device, "auto")), graph).evaluate(split, details)


def _convert(theirs: Any) -> Model:
    kind = type(theirs).__name__
    if kind not in _MODELS:
        raise UserError(f"only PyKEEN's {', '.join(_MODELS)} can be evaluated, not {kind}")
    ours_class = _MODELS[kind]
    settings: dict[str, object] = {"reciprocal": bool(theirs.use_inverse_triples)}
    if norm := getattr(theirs.interaction, "p", None):
        if norm not in (1, 2):
            raise UserError(f"only the L1 and L2 distances are supported, not scoring_fct_norm={norm}")
        settings |= {"distance": f"l{int(norm)}", "margin": 0.0}
    with evaluating(theirs):
        entities = _real(theirs.entity_representations[0](indices=None))
        # TransH's two come as (normal, translation).
        relations = torch.cat(
            [_real(table(indices=None)) for table in theirs.relation_representations][::-1], 1
        )
    if theirs.use_inverse_triples:  # PyKEEN puts each inverse right after its relation
        relations = torch.cat([relations[::2], relations[1::2]])
    dim = entities.shape[1] // ours_class.entity_parts
    with torch.random.fork_rng(devices=[]):
        ours = ours_class(len(entities), theirs.num_real_relations, dim=dim, **settings)
    ours.load_state_dict({"entities.rows": entities, "relations": relations})
    _require_same_scores(ours.eval(), theirs)
    return ours


def _real(table: Tensor) -> Tensor:
    return torch.cat([table.real, table.imag], dim=1) if table.is_complex() else table


def _require_same_scores(ours: Model, theirs: Any) -> None:
    """A few scores must agree, or PyKEEN's model is not the one that we took it for."""
    first = torch.zeros(1, dtype=torch.int64)
    with evaluating(theirs):
        expected = theirs.score_t(torch.stack([first, first], 1).to(theirs.device)).cpu()
        found = ours.scores(first, first)
    if getattr(theirs.interaction, "p", None) == 2 and not theirs.interaction.power_norm:
        expected = -expected.square()
    if (found - expected).norm() > 1e-3 * expected.norm():
        raise UserError(f"this {type(theirs).__name__} does not score as the standard one does")
