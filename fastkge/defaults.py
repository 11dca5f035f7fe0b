"""The defaults that depend on the model and on the graph's statistics, never on the graph's name."""

import math
from collections.abc import Mapping

from fastkge.data import Graph
from fastkge.settings import Settings, parse_settings


def fit_to_graph(chosen: Mapping[str, object], graph: Graph) -> Settings:
    """`chosen`, with a default for everything it leaves open."""
    given = parse_settings(chosen)
    examples = 2 * len(graph.train)
    largest_batch = 512 if given.model == "sdformer" else 1024
    # Small graphs get small batches, so that an epoch still has about 64 steps.
    batch_size = min(largest_batch, 1 << max(4, round(math.log2(examples / 64))))
    defaults: dict[str, object] = {"batch_size": batch_size, "negatives": 1024}
    if given.model == "sdformer":
        defaults |= {
            "entity_lr_factor": 2.5,
            "emb_drop": 0.2,
            "feat_drop": 0.1,
            "hid_drop": 0.3,
            "epochs": 20,
        }
    else:
        defaults |= {"lr": 0.01, "entity_lr_factor": 2.0, "epochs": 20}
        if given.model in ("distmult", "complex"):
            defaults["query_drop"] = 0.2
    if given.max_steps and "epochs" not in chosen:
        defaults["epochs"] = given.max_steps  # an epoch has at least one step
    return parse_settings({**defaults, **chosen})
