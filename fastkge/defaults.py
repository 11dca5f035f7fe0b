"""The defaults that depend on the model and on the graph's statistics, never on the graph's name.

docs/accuracy.md has the trials behind them.
"""

import math
from collections.abc import Mapping
from typing import Any

from fastkge.data import Graph
from fastkge.settings import Settings, parse_settings

_NEGATIVES = 1024  # a graph with no more entities than this is small: every entity is a candidate
_SPARSE_UNDER = 10  # examples an entity
_STEPS_AN_EPOCH = 64  # what a small graph's batches are sized for
_EXAMPLES = 3_300_000  # what a classic model's epochs add up to, unless that takes very few or many
_LARGE_FROM = 100_000  # entities; docs/scale.md has the measurement
_VALIDATION_PAIRS = 1_000_000_000  # triples × entities


def fit_to_graph(chosen: Mapping[str, object], graph: Graph) -> Settings:
    """`chosen`, with a default for everything it leaves open."""
    given = parse_settings(chosen)
    examples, entities = 2 * len(graph.train), len(graph.entities)
    small, large = entities <= _NEGATIVES, entities >= _LARGE_FROM
    batch_size = 1 << max(4, round(math.log2(examples / _STEPS_AN_EPOCH)))
    defaults = _recipe(given, small, sparse=examples < _SPARSE_UNDER * entities)
    defaults["negatives"] = _NEGATIVES
    defaults["validation_triples"] = min(max(_VALIDATION_PAIRS // entities, 200), 2000)
    if given.model == "sdformer":
        defaults |= {"batch_size": min(batch_size, 512), "epochs": 20}
    else:
        epochs = min(max(round(_EXAMPLES / examples), 5), 30)
        defaults |= {"batch_size": min(batch_size, 1024), "epochs": epochs}
    if given.model == "sdformer" or given.lift:
        # Masking overfits a small graph, and in a large one a known answer is seldom drawn.
        defaults |= {"label_smoothing": 0.1, "mask_known": not (small or large)}
    if given.row_updates if "row_updates" in chosen else large and given.candidates == "shared":
        # Dense Adam moves a rarely touched row further for each gradient; a higher rate makes up for it.
        defaults |= {"row_updates": True, "entity_lr_factor": 1.5 * defaults["entity_lr_factor"]}
    if given.max_steps:
        defaults["epochs"] = given.max_steps  # an epoch has at least one step
    return parse_settings({**defaults, **chosen})


def _recipe(given: Settings, small: bool, sparse: bool) -> dict[str, Any]:
    """The rates and the regularisation."""
    bilinear = given.model in ("distmult", "complex")
    if given.model == "sdformer" and given.lift:
        dropout = {"emb_drop": 0.0, "feat_drop": 0.1, "hid_drop": 0.1}
        return {"lr": 0.004, "entity_lr_factor": 6.0, "weight_decay": 0.1, **dropout}
    if given.model == "sdformer":
        dropout = {"emb_drop": 0.1, "feat_drop": 0.1, "hid_drop": 0.3}
        return {"lr": 0.002, "entity_lr_factor": 4.0 if sparse else 2.0, "weight_decay": 0.3, **dropout}
    if given.lift:
        dropout = {"query_drop": 0.3 if sparse else 0.1} if bilinear else {}
        return {"lr": 0.015, "entity_lr_factor": 4.0 if sparse else 2.0, "weight_decay": 0.1, **dropout}
    if bilinear and not small:
        return {"lr": 0.01, "entity_lr_factor": 0.7 if sparse else 2.0, "n3": 0.1 if sparse else 0.05}
    return {"lr": 0.01, "entity_lr_factor": 2.0, **({"query_drop": 0.2} if bilinear else {})}
