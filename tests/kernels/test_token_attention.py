import pytest
import torch
import triton
import triton.language as tl
from torch import nn

from fastkge_kernels import AttentionWeights, init_attention_weights, token_attention
from fastkge_kernels.common.dropout import DropoutMask
from fastkge_kernels.ops.token_attention.triton.plan import make_plan
from fastkge_kernels.ops.token_attention.triton.tiles import own_rows, store_tile
from tests.harness import cases
from tests.harness.capture import capture
from tests.harness.devices import ALL, DEVICE, FAST
from tests.kernels.cases.token_attention import REAL, SMALL, random_weights


def arguments(batch=3, **changes):
    """A call with 2 tokens of width 6, 2 heads and 1 layer."""
    return {
        "entity": torch.randn(batch, 12, device=DEVICE),
        "relation": torch.randn(batch, 12, device=DEVICE),
        "weights": AttentionWeights(*(w.to(DEVICE).requires_grad_() for w in random_weights(6, 9, 1))),
        "tokens": 2,
        "heads": 2,
    } | changes


def stock_layer(weights, index, heads):
    _, hidden, width = weights.up_weight.shape
    layer = nn.TransformerEncoderLayer(width, heads, hidden, 0.0, "gelu", batch_first=True, norm_first=True)
    prefixes = {
        "qkv": "self_attn.in_proj_",
        "out": "self_attn.out_proj.",
        "up": "linear1.",
        "down": "linear2.",
    }
    state = {}
    for kind in ("weight", "bias"):
        state |= {
            prefix + kind: getattr(weights, f"{name}_{kind}")[index] for name, prefix in prefixes.items()
        }
        state[f"norm1.{kind}"], state[f"norm2.{kind}"] = getattr(weights, f"norm_{kind}")[index]
    layer.load_state_dict(state)
    return layer


@pytest.mark.parametrize("layers", [0, 2])
def test_reference_is_two_layer_norms_and_stock_encoder_layers(layers):
    weights = random_weights(6, 9, layers)
    sides = torch.randn(2, 5, 3, 6)
    standard = (sides - sides.mean(3, keepdim=True)) / (
        sides.var(3, correction=0, keepdim=True) + 1e-5
    ).sqrt()
    x = torch.cat(
        [standard[i] * weights.token_norm_weight[i] + weights.token_norm_bias[i] for i in (0, 1)], 1
    )
    for index in range(layers):
        x = stock_layer(weights, index, heads=2)(x)
    actual = token_attention(*sides.flatten(2), weights, tokens=3, heads=2, backend="reference")
    torch.testing.assert_close(actual, x)


@pytest.mark.parametrize(("block", "linear"), [(0, "out"), (1, "down")])
def test_dropout_scales_the_output_of_each_block(block, linear):
    call = arguments(backend="reference")
    keep = torch.zeros(1, 2, 3, 4, 6, dtype=torch.bool, device=DEVICE)
    keep[:, block] = True
    dropped = token_attention(**call, dropout=DropoutMask(keep, 2.0))
    scaled = {
        name: weight * (2 if name.startswith(linear) else 0)
        for name, weight in call["weights"]._asdict().items()
        if name.startswith(("out", "down"))
    }
    torch.testing.assert_close(
        dropped, token_attention(**call | {"weights": call["weights"]._replace(**scaled)})
    )


def test_the_default_backend_exports_with_a_dynamic_batch():
    weights = random_weights(6, 9, 2)

    class Encoder(nn.Module):
        def forward(self, entity, relation):
            return token_attention(entity, relation, weights, tokens=2, heads=2)

    batch = {0: torch.export.Dim("batch")}
    example = torch.randn(3, 12), torch.randn(3, 12)
    exported = torch.export.export(Encoder(), example, dynamic_shapes=(batch, batch)).module()
    assert "fastkge" not in exported.code
    for size in (1, 7):
        inputs = torch.randn(2, size, 12)
        torch.testing.assert_close(exported(*inputs), Encoder()(*inputs))


@pytest.mark.parametrize("backend", ALL)
def test_an_empty_batch_gives_no_rows_and_zero_gradients(backend):
    call = arguments(batch=0, backend=backend)
    with cases.unwritten_memory_as_nan():
        output = token_attention(**call)
        gradients = torch.autograd.grad(output.sum(), call["weights"])
    assert output.shape == (0, 4, 6)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("backend", ALL)
def test_autocast_changes_nothing(backend):
    call = arguments(backend=backend)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        inside = token_attention(**call)
    assert torch.equal(inside, token_attention(**call))


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_tensors_give_float32_tokens_and_gradients_of_their_own_dtype(backend, dtype):
    call = arguments()
    leaves = [
        x.detach().to(dtype).requires_grad_() for x in (call["entity"], call["relation"], *call["weights"])
    ]
    seed = torch.randn(3, 4, 6, device=DEVICE)

    def run(backend):
        output = token_attention(
            *leaves[:2], AttentionWeights(*leaves[2:]), tokens=2, heads=2, backend=backend
        )
        return output, *torch.autograd.grad(output, leaves, seed)

    actual = run(backend)
    assert actual[0].dtype == torch.float32
    torch.testing.assert_close(actual, run("reference"))


@pytest.mark.parametrize("backend", FAST)
def test_evaluation_gives_the_numbers_of_training(backend):
    inputs = cases.make_inputs(SMALL[0], DEVICE)
    with torch.no_grad():
        evaluated = SMALL[0].call(inputs, backend, "fp32")
    torch.testing.assert_close(evaluated, SMALL[0].call(inputs, backend, "fp32"))


@triton.jit
def mark_own_rows(buffer, batch, P: tl.constexpr):
    first, count, _ = own_rows(batch, P)
    store_tile(buffer, first, count, 0, P.width, tl.full((16, 16), 1, tl.int32) + tl.program_id(0))


def test_rows_past_element_two_to_the_31_are_addressed():
    plan = make_plan(1, 1, 1, torch.empty(1, 1, 16, device=DEVICE))._replace(samples=1 << 26)
    buffer = torch.empty((1 << 31) + 32, dtype=torch.int8, device=DEVICE)  # all but two pages stay untouched
    mark_own_rows[(2,)](buffer, plan.samples + 1, plan)
    assert buffer[-32:].tolist() == [2] * 32


def test_triton_backend_accepts_an_undefined_gradient():
    class Block(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())
        backward = staticmethod(lambda ctx, gradient: None)

    call = arguments(backend="triton")
    Block.apply(token_attention(**call)).backward()
    assert all(weight.grad is None for weight in call["weights"])


@pytest.mark.parametrize("preset", REAL, ids=str)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_presets_take_two_launches_forward_and_four_backward(preset, precision):
    inputs = cases.make_inputs(preset, DEVICE)
    with capture(execute=False) as forward:
        output = preset.call(inputs, "triton", precision)
    seed = torch.ones_like(output)
    with capture(execute=False) as backward:
        output.backward(seed)
    assert len(forward) <= 2, forward
    assert len(backward) <= 4, backward


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"relation": torch.zeros(2, 12)}, ValueError, r"both be \[B, d\]"),
        ({"tokens": 5}, ValueError, "tokens must divide"),
        ({"tokens": 0}, ValueError, "tokens must divide"),
        ({"heads": 4}, ValueError, "heads must divide"),
        ({"heads": 0}, ValueError, "heads must divide"),
        ({"tokens": 3}, ValueError, r"token_norm_weight must have shape \[2, 4\]"),
        ({"relation": torch.zeros(3, 12, dtype=torch.int64)}, ValueError, "relation must be floating point"),
        ({"relation": torch.zeros(3, 12, device="meta")}, ValueError, "relation must be on"),
        ({"dropout": DropoutMask(torch.ones(1, 2, 3, 4, 6), 1.0)}, ValueError, "dropout must be bool"),
        ({"dropout": DropoutMask(torch.ones(3, 4, 6).bool(), 1.0)}, ValueError, r"shape \[1, 2, 3, 4, 6\]"),
        ({"precision": "fp16"}, ValueError, "precision must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        token_attention(**arguments(**changes))


@pytest.mark.parametrize(("tokens", "width"), [(17, 2), (1, 513)])
def test_triton_backend_names_its_limits(tokens, width):
    rows = torch.zeros(1, tokens * width)
    with pytest.raises(ValueError, match="at most 16 tokens of width at most 512"):
        token_attention(
            rows, rows, init_attention_weights(width, 1, 0), tokens=tokens, heads=1, backend="triton"
        )


def test_initial_weights_refuse_impossible_sizes():
    with pytest.raises(ValueError, match="layers at least 0"):
        init_attention_weights(4, 16, -1)
