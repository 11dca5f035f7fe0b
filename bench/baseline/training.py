"""A training step: batch, negatives, masking, forward, backward and fused AdamW."""

import gc

import torch
from torch import Tensor

from bench.baseline.models import Model
from bench.baseline.scoring import KnownBits


def both_ways(triples: Tensor, relations: int) -> Tensor:
    """[3, 2n]: the columns (h, r, t), then (t, r + R, h)."""
    heads, kinds, tails = triples.long().T
    return torch.cat([torch.stack([heads, kinds, tails]), torch.stack([tails, kinds + relations, heads])], 1)


class Step:
    """Call it for each batch after `begin_epoch`. When `graphed`, a call replays one CUDA graph."""

    def __init__(self, model: Model, triples: Tensor, *, bf16: bool, compiled: bool, graphed: bool) -> None:
        self.recipe = recipe = model.recipe
        graphed = graphed and not recipe.row_updates  # SparseAdam reads values back
        self.bf16, self.graphed = bf16, graphed
        self.device = device = model.entities.weight.device
        self.entities, kinds = model.entities.num_embeddings, model.relations.num_embeddings
        rows = both_ways(triples.to(device), kinds // 2)
        distinct, queries = (rows[0] * kinds + rows[1]).unique(return_inverse=True)
        self.examples = torch.cat([rows, queries[None]])
        self.known = KnownBits(queries, rows[2], len(distinct), self.entities) if recipe.mask_known else None
        self.per_epoch = -(-len(queries) // recipe.batch_size)
        self.order = torch.zeros(self.per_epoch, recipe.batch_size, dtype=torch.int64, device=device)
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self.loss_sum = torch.zeros((), device=device)
        self.loss_of = torch.compile(model, dynamic=False, fullgraph=True) if compiled else model
        groups: dict[float, list[Tensor]] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        for weight in model.parameters():
            lr = recipe.lr * (recipe.entity_lr_factor if weight is model.entities.weight else 1.0)
            if (
                weight is model.entities.weight and recipe.row_updates
            ):  # it has no weight decay to spend time on
                self.optimizers.append(torch.optim.SparseAdam([weight], lr))
            else:
                groups.setdefault(lr, []).append(weight)
        dense = [{"params": weights, "lr": lr} for lr, weights in groups.items()]
        self.optimizers.append(
            torch.optim.AdamW(dense, weight_decay=recipe.weight_decay, fused=True, capturable=graphed)
        )
        self.zero_grad = model.zero_grad
        self.graph: torch.cuda.CUDAGraph | None = None

    def begin_epoch(self) -> None:
        order = torch.randperm(self.examples.shape[1], device=self.device)
        self.order.copy_(order.repeat(2)[: self.order.numel()].view_as(self.order))
        self.position.zero_()
        self.loss_sum.zero_()

    def __call__(self) -> None:
        if not self.graphed:
            self.run()
            return
        self.graph = self.graph or self.capture()
        self.graph.replay()

    def run(self) -> None:
        recipe = self.recipe
        self.zero_grad()
        batch = self.examples.index_select(1, self.order.index_select(0, self.position)[0])
        shape = [recipe.negatives] if recipe.candidates == "shared" else [recipe.batch_size, recipe.negatives]
        negatives = torch.randint(self.entities, shape, device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            loss = self.loss_of(batch, negatives, self.known)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.loss_sum += loss.detach()
        self.position += 1

    def capture(self) -> torch.cuda.CUDAGraph:
        """PyTorch's recipe for whole-network capture: warm up on a side stream, and drop the gradients."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.run()
        torch.cuda.current_stream().wait_stream(stream)
        self.zero_grad()
        self.position -= 3
        gc.collect()  # an earlier graph that is freed during a capture breaks it
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.run()
        return graph
