import torch

from fastkge_kernels import AttentionWeights, init_attention_weights, token_attention
from fastkge_kernels.common.dropout import DropoutMask
from tests.harness.cases import Case


def random_weights(width, hidden, layers):
    """Initial weights, with norms and biases moved off 1 and 0, where mistakes hide."""
    weights = init_attention_weights(width, hidden, layers)
    return AttentionWeights(
        *(
            weight + 0.2 * torch.randn_like(weight) if "norm" in name or "bias" in name else weight
            for name, weight in weights._asdict().items()
        )
    )


def case(name, batch, dim, tokens, heads, layers, hidden=None, dropout=True, training=True, **options):
    width = dim // tokens

    def inputs():
        tensors = {"entity": torch.randn(batch, dim), "relation": torch.randn(batch, dim)}
        tensors |= random_weights(width, hidden or 4 * width, layers)._asdict()
        for tensor in tensors.values():
            tensor.requires_grad_(training and tensor.numel() > 0)
        if dropout and training:
            tensors["keep"] = torch.rand(layers, 2, batch, 2 * tokens, width) >= 0.2
        return tensors

    def call(inputs, backend, precision):
        return token_attention(
            inputs["entity"],
            inputs["relation"],
            AttentionWeights(*[inputs[field] for field in AttentionWeights._fields]),
            tokens=tokens,
            heads=heads,
            dropout=DropoutMask(inputs["keep"], 1.25) if "keep" in inputs else None,
            backend=backend,
            precision=precision,
        )

    return Case(f"token_attention-{name}", inputs, call, **options)


SMALL = [
    case("odd", batch=3, dim=30, tokens=3, heads=2, layers=2, hidden=23, traced=True),
    case("tall-tiles", batch=43, dim=18, tokens=3, heads=3, layers=1),
    case("wide-head", batch=2, dim=150, tokens=1, heads=1, layers=1, hidden=140, dropout=False),
    case("one-column-heads", batch=2, dim=110, tokens=11, heads=10, layers=1),
    case("no-layers", batch=5, dim=24, tokens=2, heads=2, layers=0),
    case("evaluation", batch=1, dim=32, tokens=4, heads=2, layers=3, training=False),
]
REAL = [
    case("4-tokens", batch=128, dim=256, tokens=4, heads=4, layers=4),
    case("2-tokens", batch=256, dim=256, tokens=2, heads=2, layers=4),
    case("8-tokens", batch=256, dim=256, tokens=8, heads=4, layers=4),
]
SUPPORTED = [
    case("batch-4096", batch=4096, dim=256, tokens=4, heads=4, layers=4),
    case("width-512", batch=37, dim=512, tokens=1, heads=2, layers=2),
    case("width-100", batch=37, dim=200, tokens=2, heads=4, layers=2, hidden=150),
    case("16-tokens", batch=300, dim=128, tokens=16, heads=8, layers=2),
    case("64-heads-evaluation", batch=1, dim=256, tokens=2, heads=64, layers=4, training=False),
    case("no-layers", batch=128, dim=256, tokens=4, heads=4, layers=0, precisions=("fp32",)),
]
