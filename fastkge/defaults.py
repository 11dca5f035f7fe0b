"""The defaults that depend on the model and on the graph's statistics, never on the graph's name."""

import math
from collections.abc import Mapping

from fastkge.data import Graph
from fastkge.settings import Settings, parse_settings

_NEGATIVES = 1024
_STEPS_AN_EPOCH = 64  # what a small graph's batches are sized for
_EXAMPLES = 3_300_000  # what a classic model's epochs add up to, unless that takes very few or many
_ROW_UPDATES_FROM = 100_000  # entities; docs/scale.md has the measurement
_VALIDATION_PAIRS = 1_000_000_000  # triples × entities


def fit_to_graph(chosen: Mapping[str, object], graph: Graph) -> Settings:
    """`chosen`, with a default for everything it leaves open."""
    given = parse_settings(chosen)
    examples = 2 * len(graph.train)
    batch_size = 1 << max(4, round(math.log2(examples / _STEPS_AN_EPOCH)))
    entities = len(graph.entities)
    large = given.candidates == "shared" and entities >= _ROW_UPDATES_FROM
    by_rows = given.row_updates if "row_updates" in chosen else large
    defaults: dict[str, object] = {
        "negatives": _NEGATIVES,
        "row_updates": by_rows,
        # Dense Adam moves a rarely touched row further for each gradient; a higher rate makes up for it.
        "entity_lr_factor": 5.0 if by_rows else 2.5 if given.model == "sdformer" else 2.0,
        "validation_triples": min(max(_VALIDATION_PAIRS // entities, 200), 2000),
    }
    if given.model == "sdformer":
        defaults |= {"batch_size": min(batch_size, 512), "epochs": 20}
        defaults |= {"emb_drop": 0.2, "feat_drop": 0.1, "hid_drop": 0.3}
    else:
        epochs = min(max(round(_EXAMPLES / examples), 5), 30)
        defaults |= {"batch_size": min(batch_size, 1024), "epochs": epochs, "lr": 0.01}
    if given.model in ("distmult", "complex"):
        # N3 validates better than dropout on large plain tables, and worse on small ones.
        defaults |= {"n3": 0.03} if not given.lift and entities > _NEGATIVES else {"query_drop": 0.2}
    if given.max_steps:
        defaults["epochs"] = given.max_steps  # an epoch has at least one step
    return parse_settings({**defaults, **chosen})
