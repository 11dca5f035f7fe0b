"""Named recipes, and recipes read from TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from fastkge.errors import UserError
from fastkge.settings import MODEL_NAMES

# Neither paper says at which epoch it stopped, so these run until validation stops improving.
_PAPER = {
    "entity_lr_factor": 1.0,
    "weight_decay": 0.0,
    "row_updates": False,
    "schedule": "constant",
    "patience": 30,
    "validation_triples": 50_000,
}
_SDFORMER_PAPER = {
    **_PAPER,
    "model": "sdformer",
    "dim": 256,
    "layers": 4,
    "candidates": "per-query",
    "negatives": 1000,
    "mask_known": True,
    "loss": "sigmoid",
    "label_smoothing": 0.2,
    "epochs": 1000,
}
_TABLE_3_COLUMNS = ("batch_size", "lr", "emb_drop", "feat_drop", "hid_drop", "tokens", "heads")
_TABLE_3 = {
    "sdformer-paper-fb15k-237": (128, 0.0005, 0.3, 0.4, 0.5, 4, 4),
    "sdformer-paper-wn18rr": (256, 0.00125, 0.3, 0.1, 0.5, 2, 2),
    "sdformer-paper-fb15k": (256, 0.001, 0.2, 0.2, 0.2, 8, 4),
    "sdformer-paper-wn18": (256, 0.00125, 0.2, 0.3, 0.3, 4, 4),
    "sdformer-minus-paper-fb15k-237": (128, 0.0005, 0.3, 0.4, 0.5, 4, 4),
    "sdformer-minus-paper-wn18rr": (128, 0.0005, 0.3, 0.4, 0.5, 2, 8),
    "sdformer-minus-paper-fb15k": (128, 0.001, 0.2, 0.3, 0.4, 4, 4),
    "sdformer-minus-paper-wn18": (256, 0.00125, 0.3, 0.2, 0.3, 4, 4),
}

# Cai et al. (2024) give the network, the epochs and a grid of rates, but no loss, batch or negatives.
_LIFTNET_PAPER = {
    **_PAPER,
    "lift": 16,
    "dim": 512,
    "reciprocal": False,
    "lr": 0.01,
    "epochs": 500,
    "batch_size": 1024,
    "negatives": 1024,
    "mask_known": False,
    "label_smoothing": 0.0,
    "query_drop": 0.0,
}

# In the minutes that 2 cores allow, more epochs of a lighter encoder beat fewer of the paper's.
_LIGHT_SDFORMER = {"model": "sdformer", "layers": 1, "filters": 2, "attention_drop": 0.0, "feat_drop": 0.0}
_WORDNET_SDFORMER = {**_LIGHT_SDFORMER, "tokens": 2, "heads": 2, "negatives": 4096, "entity_lr_factor": 3.0}
_UMLS_DISTANCE = {"lift": 16, "dim": 128, "distance": "l1", "lr": 0.04, "entity_lr_factor": 1.0}

PRESETS: dict[str, dict[str, object]] = {
    **{
        name: {
            **_SDFORMER_PAPER,
            **dict(zip(_TABLE_3_COLUMNS, row, strict=True)),
            # 2×4 is the best single size in the paper's Table 9.
            "kernel_sizes": "2x4" if "minus" in name else "1x9,2x4,3x3",
        }
        for name, row in _TABLE_3.items()
    },
    **{f"ln-{model}-paper": {**_LIFTNET_PAPER, "model": model} for model in MODEL_NAMES[1:]},
    "sdformer-fb15k-237": {**_LIGHT_SDFORMER, "entity_lr_factor": 1.0, "weight_decay": 0.5, "epochs": 20},
    "sdformer-wn18rr": {**_WORDNET_SDFORMER, "lr": 0.003, "weight_decay": 0.4, "epochs": 32},
    "sdformer-wn18": {**_WORDNET_SDFORMER, "lr": 0.003, "hid_drop": 0.1, "weight_decay": 0.2, "epochs": 14},
    "ln-sdformer-fb15k-237": {**_LIGHT_SDFORMER, "lift": 16, "epochs": 12},
    "ln-complex-fb15k-237": {
        "model": "complex",
        "lift": 16,
        "dim": 128,
        "query_drop": 0.3,
        "entity_lr_factor": 1.0,
        "weight_decay": 0.3,
        "epochs": 20,
    },
    "ln-transe-umls": {**_UMLS_DISTANCE, "model": "transe", "batch_size": 256},
    "ln-transh-umls": {**_UMLS_DISTANCE, "model": "transh", "batch_size": 256, "epochs": 60},
}


def load_preset(preset: str | Path) -> dict[str, Any]:
    """The settings of a named preset, or of a TOML file of `key = value` lines."""
    if str(preset).lower() in PRESETS:
        return dict(PRESETS[str(preset).lower()])
    if Path(preset).suffix.lower() != ".toml":
        raise UserError(
            f"there is no preset {str(preset)!r}: give a .toml file or one of {', '.join(PRESETS)}"
        )
    try:
        return tomllib.loads(Path(preset).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the preset {preset} as UTF-8 TOML: {error}") from None
