"""`token_attention` as its equations read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.common.dropout import dropped
from fastkge_kernels.ops.token_attention.problem import Problem
from fastkge_kernels.ops.token_attention.weights import NORM_EPSILON, AttentionWeights


def token_attention(problem: Problem) -> Tensor:
    entity, relation, weights, keep, keep_scale, tokens, heads, precision = problem
    dtype = torch.promote_types(entity.dtype, torch.float32)
    w = AttentionWeights(*(weight.to(dtype) for weight in weights))

    def drop(x: Tensor, layer: int, block: int) -> Tensor:
        return dropped(x, None if keep is None else keep[layer, block], keep_scale)

    with torch.autocast(entity.device.type, torch.bfloat16, enabled=precision == "bf16"):
        sides = [
            _norm(rows.to(dtype).unflatten(1, (tokens, -1)), w.token_norm_weight[i], w.token_norm_bias[i])
            for i, rows in enumerate((entity, relation))
        ]
        x = torch.cat(sides, dim=1)
        for i in range(len(w.qkv_weight)):
            qkv = F.linear(_norm(x, w.norm_weight[i, 0], w.norm_bias[i, 0]), w.qkv_weight[i], w.qkv_bias[i])
            q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            context = F.softmax(q @ k.mT / q.shape[-1] ** 0.5, dim=-1) @ v
            x = x + drop(F.linear(context.transpose(1, 2).flatten(2), w.out_weight[i], w.out_bias[i]), i, 0)
            up = F.linear(_norm(x, w.norm_weight[i, 1], w.norm_bias[i, 1]), w.up_weight[i], w.up_bias[i])
            x = x + drop(F.linear(F.gelu(up), w.down_weight[i], w.down_bias[i]), i, 1)
    return x


def _norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, NORM_EPSILON)
