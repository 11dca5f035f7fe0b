"""Everything that decides a run, as one typed record."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from fastkge.errors import UserError
from fastkge_kernels import Backend, ConvLayout, LiftPlan, Precision, Splicing, plan_lift

MODEL_NAMES = ("sdformer", "transe", "transh", "distmult", "complex")
CUSTOM = "custom:"
"""Starts the name of a model class that is not ours."""


def _split_kernel_sizes(sizes: object) -> object:
    """Accept `"1x9,3x3"` and `["1x9", "3x3"]` beside `[[1, 9], [3, 3]]`."""
    listed = sizes.split(",") if isinstance(sizes, str) else sizes
    if isinstance(listed, list | tuple):
        return [size.split("x") if isinstance(size, str) else size for size in listed]
    return listed


Share = Annotated[float, Field(ge=0, lt=1)]
KernelSizes = Annotated[tuple[tuple[PositiveInt, PositiveInt], ...], BeforeValidator(_split_kernel_sizes)]


class Settings(BaseModel):
    """docs/settings.md describes each field. `fastkge.train` fits some of these defaults to the graph."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = "sdformer"
    dim: Annotated[int, Field(gt=0, le=65_536)] = 256
    lift: PositiveInt | None = None
    lift_layers: PositiveInt = 2
    lift_kind: Literal["conv", "linear"] = "conv"

    reciprocal: bool = True
    query_drop: Share = 0.0
    n3: Annotated[float, Field(ge=0)] = 0.0
    distance: Literal["l2", "l1"] = "l2"
    margin: float = 9.0

    tokens: PositiveInt = 4
    heads: PositiveInt = 4
    layers: NonNegativeInt = 4
    feedforward: PositiveInt = 4
    attention_drop: Share = 0.1
    convolution: bool = True
    splicing: Splicing = "stack-alternate"
    image_height: PositiveInt = 16
    kernel_sizes: KernelSizes = ((1, 9), (2, 4), (3, 3))
    filters: PositiveInt = 16
    emb_drop: Share = 0.3
    feat_drop: Share = 0.4
    hid_drop: Share = 0.5

    candidates: Literal["shared", "per-query", "all"] = "shared"
    negatives: PositiveInt = 1000
    answers: Literal["one", "all"] = "one"
    mask_known: bool = False
    loss: Literal["sigmoid", "softmax"] = "softmax"
    label_smoothing: Share = 0.0

    batch_size: PositiveInt = 128
    lr: PositiveFloat = 0.002
    entity_lr_factor: PositiveFloat = 1.0
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    row_updates: bool = False
    schedule: Literal["constant", "decay"] = "decay"
    warmup: Share = 0.05
    epochs: PositiveInt = 30
    max_steps: PositiveInt | None = None
    time_limit: PositiveFloat | None = None
    validate_every: NonNegativeInt = 1
    validation_triples: PositiveInt = 2000
    patience: NonNegativeInt = 10
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0

    device: str = "auto"
    backend: Backend = "auto"
    precision: Literal["auto"] | Precision = "auto"
    cuda_graph: bool = True
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0

    @property
    def conv_layout(self) -> ConvLayout:
        return ConvLayout(
            self.dim, self.tokens, self.splicing, self.kernel_sizes, self.filters, self.image_height
        )

    @property
    def lift_plan(self) -> LiftPlan | None:
        return plan_lift(self.lift, self.dim, self.lift_layers, self.lift_kind) if self.lift else None

    @model_validator(mode="before")
    @classmethod
    def _lift_to_the_papers_width(cls, values: dict[str, Any]) -> dict[str, Any]:
        classic = values.get("model", "sdformer") != "sdformer"
        return {"dim": 512, **values} if classic and values.get("lift") else values

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in MODEL_NAMES and not name.startswith(CUSTOM):
            raise ValueError(f"should be one of {', '.join(MODEL_NAMES)}")
        return name

    @model_validator(mode="after")
    def _possible_together(self) -> Self:
        if self.answers == "all" and self.candidates != "all":
            raise ValueError("answers=all (KvsAll) needs candidates=all")
        if self.row_updates and self.candidates != "shared":
            raise ValueError("row_updates needs candidates=shared: other candidates touch most of the table")
        if self.weight_decay * self.lr * max(self.entity_lr_factor, 1) >= 1:
            raise ValueError("weight_decay times the highest rate must be under 1: lower weight_decay or lr")
        _ = self.lift_plan
        if self.model != "sdformer":
            return self
        if self.dim % self.tokens:
            raise ValueError(f"tokens={self.tokens} must divide dim={self.dim}: {_divisors(self.dim)}")
        if self.layers and (width := self.dim // self.tokens) % self.heads:
            raise ValueError(f"heads={self.heads} must divide dim / tokens = {width}: {_divisors(width)}")
        if self.batch_size < 2:
            raise ValueError("batch_size must be at least 2 for SDFormer's batch norm")
        if self.convolution:
            _ = self.conv_layout
        return self


_SDFORMER_ONLY = (
    *("tokens", "heads", "layers", "feedforward", "attention_drop", "convolution", "splicing"),
    *("image_height", "kernel_sizes", "filters", "emb_drop", "feat_drop", "hid_drop"),
)
_READ_BY = {
    **dict.fromkeys(_SDFORMER_ONLY, ("sdformer",)),
    **dict.fromkeys(("distance", "margin"), ("transe", "transh")),
    **dict.fromkeys(("reciprocal", "query_drop"), MODEL_NAMES[1:]),
    "n3": ("distmult", "complex"),
}


def parse_settings(values: Mapping[str, object]) -> Settings:
    """Check `values`, or raise an error that names each wrong setting and what is allowed."""
    require_known_names(values)
    try:
        settings = Settings.model_validate(dict(values))
    except ValidationError as error:
        problems: dict[object, str] = {}
        for problem in error.errors():
            name = problem["loc"][0] if problem["loc"] else None
            message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if name in problems:  # one message for each member of a union
                message = f"{problems[name]}, or {message.removeprefix('should be ')}"
            elif name:
                message = f"{name}={values.get(str(name))!r} {message}"
            problems[name] = message
        raise UserError("; ".join(problems.values())) from None
    for name, models in _READ_BY.items():
        changed = getattr(settings, name) != Settings.model_fields[name].default
        if changed and settings.model in MODEL_NAMES and settings.model not in models:
            raise UserError(f"{name} is a setting of {', '.join(models)}, not of {settings.model}")
    return settings


def require_known_names(values: Mapping[str, object]) -> None:
    for name in sorted(values.keys() - Settings.model_fields.keys()):
        close = " or ".join(difflib.get_close_matches(name, Settings.model_fields))
        hint = f"did you mean {close}?" if close else f"the settings are {', '.join(Settings.model_fields)}"
        raise UserError(f"there is no setting {name!r}: {hint}")


def _divisors(number: int) -> str:
    return "use one of " + ", ".join(str(n) for n in range(1, 65) if number % n == 0)
