"""Named recipes, and recipes read from TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from fastkge.errors import UserError

# Li et al. (2024) do not say how long they trained, so these run until validation stops improving.
_SDFORMER_PAPER = {
    "model": "sdformer",
    "dim": 256,
    "layers": 4,
    "candidates": "per-query",
    "negatives": 1000,
    "mask_known": True,
    "loss": "sigmoid",
    "label_smoothing": 0.2,
    "entity_lr_factor": 1.0,
    "row_updates": False,
    "schedule": "constant",
    "epochs": 1000,
    "patience": 30,
    "validation_triples": 50_000,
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

PRESETS: dict[str, dict[str, object]] = {
    name: {
        **_SDFORMER_PAPER,
        **dict(zip(_TABLE_3_COLUMNS, row, strict=True)),
        # 2×4 is the best single size in the paper's Table 9.
        "kernel_sizes": "2x4" if "minus" in name else "1x9,2x4,3x3",
    }
    for name, row in _TABLE_3.items()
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
