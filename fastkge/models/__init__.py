"""A model is an entity table, a query encoder and a metric."""

from fastkge.errors import UserError
from fastkge.models.classic import BilinearModel, ComplEx, DistMult, TransE, TransH
from fastkge.models.model import Model
from fastkge.models.sdformer import SDFormer
from fastkge.settings import CUSTOM, Settings

__all__ = ["BilinearModel", "ComplEx", "DistMult", "Model", "SDFormer", "TransE", "TransH", "build_model"]


def build_model(
    settings: Settings, num_entities: int, num_relations: int, custom: type[Model] | None = None
) -> Model:
    """The model that `settings` name. A stored name never imports code: `custom` must supply it."""
    for model in (SDFormer, TransE, TransH, DistMult, ComplEx, custom):
        if model and model.name() == settings.model:
            return model(num_entities, num_relations, **settings.model_dump())
    name = settings.model.removeprefix(CUSTOM)
    raise UserError(f"this run's model is the class {name}: open it from Python, passing model={name}")
