"""Train, evaluate and deploy knowledge graph embeddings.

Names are imported on first use, so that `fastkge --help` and `fastkge inspect` never wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastkge.data import Graph, load_graph
    from fastkge.errors import UserError
    from fastkge.models import BilinearModel, ComplEx, DistMult, Model, SDFormer, TransE, TransH
    from fastkge.pykeen_bridge import evaluate_pykeen
    from fastkge.runs.run import Run, load_run
    from fastkge.settings import Settings
    from fastkge.training.api import train

__all__ = [
    "BilinearModel",
    "ComplEx",
    "DistMult",
    "Graph",
    "Model",
    "Run",
    "SDFormer",
    "Settings",
    "TransE",
    "TransH",
    "UserError",
    "evaluate_pykeen",
    "load_graph",
    "load_run",
    "train",
]

_MODULES = ("errors", "data", "settings", "models", "runs.run", "training.api", "pykeen_bridge")


def __getattr__(name: str) -> object:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"fastkge.{module}"), name, None):
            globals()[name] = found
            return found
    raise AttributeError(f"module 'fastkge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
