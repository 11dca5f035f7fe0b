import torch

from fastkge_kernels.common.batch_norm import BatchNorm
from fastkge_kernels.common.dropout import DropoutMask
from fastkge_kernels.ops.projection.api import projection
from tests.harness.cases import Case


def norm_inputs(name, channels, mean=0.0):
    return {
        f"{name} weight": (0.5 + torch.rand(channels)).requires_grad_(),
        f"{name} bias": (mean + 0.3 * torch.randn(channels)).requires_grad_(),
        f"{name} running_mean": 0.3 * torch.randn(channels),
        f"{name} running_var": 0.5 + torch.rand(channels),
    }


def take_norm(name, inputs):
    return BatchNorm(*[inputs[f"{name} {field}"] for field in BatchNorm._fields])


def clear_the_kink(name, inputs, activations):
    """Nudge a batch norm's bias so that the ReLU after it gets nothing within rounding error of zero.

    Among a million activations one would be, and its side of zero changes a gradient by a thousandth.
    `activations(inputs)` gives the ReLU's outputs as [values, channels] tensors, for consecutive channels.
    """
    lift, key, nudges = 4, f"{name} bias", []
    probe = {label: tensor.detach().clone() for label, tensor in inputs.items()}
    probe[key] += lift
    for values in activations(probe):
        if len(values) < 32:
            return inputs
        values = (values - lift).T.sort().values
        # What dropout zeroed is one value many times over, which would fill the window and leave no gap.
        values[:, 1:][values.diff() == 0] = -lift
        nearest = values.gather(1, values.abs().topk(32, largest=False).indices).sort().values
        widest = nearest.diff().argmax(1, keepdim=True)
        nudges.append((nearest.gather(1, widest) + nearest.gather(1, widest + 1)).flatten() / 2)
    return inputs | {key: (inputs[key].detach() - torch.cat(nudges)).requires_grad_()}


def case(name, batch, width, dim, training=True, dropout=True, mean=0.0, **options):
    def inputs():
        tensors = {
            # Exact in bf16, as the convolution leaves them at that precision.
            "features": torch.randn(batch, width).relu().bfloat16().float().requires_grad_(),
            "weight": (torch.randn(dim, width) / width**0.5).requires_grad_(),
            "bias": (mean + torch.randn(dim)).requires_grad_(),
            **norm_inputs("norm", dim),
            "keep": torch.rand(batch, dim) > 0.3,
        }
        return clear_the_kink("norm", tensors, lambda probe: call(probe, "reference", "fp32")[:1])

    def call(inputs, backend, precision):
        norm = take_norm("norm", inputs)
        queries = projection(
            inputs["features"].bfloat16() if precision == "bf16" else inputs["features"],
            inputs["weight"],
            inputs["bias"],
            norm,
            training=training,
            dropout=DropoutMask(inputs["keep"], 1 / 0.7) if dropout else None,
            backend=backend,
            precision=precision,
        )
        return queries, *norm[2:]

    return Case(f"projection-{name}", inputs, call, **options)


SMALL = [
    case("odd", 7, 531, 13, traced=True),
    case("evaluation-one-row", 1, 40, 20, training=False, dropout=False),
    case("evaluation-dropout", 5, 40, 20, training=False),
    case("several-tiles", 150, 140, 135),
    case("no-dropout", 70, 24, 6, dropout=False),
]
REAL = [
    case("batch-128", 128, 19_824, 256),
    case("batch-256", 256, 19_824, 256),
    case("single-size-batch-128", 128, 6_960, 256),
]
SUPPORTED = [
    case("evaluation-one-row", 1, 19_824, 256, training=False, dropout=False),
    case("width-200", 37, 6_531, 200),
    case("no-convolution", 4_096, 1_024, 512),
]
