"""One training step, from drawing the batch to updating the weights, with no value read back."""

import gc
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fastkge.data import Graph
from fastkge.models import Model
from fastkge.team import ALONE, Team
from fastkge.training.batches import Batches
from fastkge.training.gradients import loss_and_gradients
from fastkge.training.optimizer import Adam
from fastkge_kernels import BufferPool, Gradient


class Step:
    """Call it once for each batch of an epoch, after `begin_epoch`. On CUDA a call replays one graph."""

    def __init__(self, model: Model, graph: Graph, team: Team = ALONE) -> None:
        self.model = model
        self.team = team
        self.batches = Batches(graph, model.settings, model.device, team)
        self.optimizer = Adam(model, self.batches.per_epoch)
        self.position = torch.zeros(1, dtype=torch.int64, device=model.device)
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=model.device)
        self.loss = torch.zeros((), device=model.device)
        self.gradients: list[Gradient] = []
        self.buffers = BufferPool()
        # The other backends may read values back, which a graph cannot hold.
        capturable = model.device.type == "cuda" and model.backend == "triton" and team.size == 1
        self.graphed = model.settings.cuda_graph and capturable
        self._graph: torch.cuda.CUDAGraph | None = None

    def begin_epoch(self, epoch: int, horizon: int) -> None:
        """Shuffle, seed torch's generator, and plan the learning rates of a run of `horizon` steps."""
        order_seed, noise_seed = np.random.SeedSequence([self.model.settings.seed, epoch]).generate_state(2)
        self.batches.shuffle(int(order_seed))
        torch.manual_seed(int(noise_seed))
        self.optimizer.plan_epoch(epoch * self.batches.per_epoch, horizon)
        self.position.zero_()
        self.loss_sum.zero_()
        self.model.train()
        self.optimizer.round_weights()

    def __call__(self) -> None:
        if not self.graphed:
            self.run()
            return
        with torch.cuda.device(self.model.device):
            self._graph = self._graph or self._capture()
            self._graph.replay()

    @torch.enable_grad()
    def run(self) -> None:
        self.gradients = []  # frees the last step's before this one's are made
        batch = self.batches.draw(self.position)
        with self.buffers.active():
            weights, rounded = self.optimizer.named, self.optimizer.rounded
            self.loss, self.gradients = loss_and_gradients(self.model, weights, rounded, batch, self.team)
            self.optimizer.update(self.gradients, self.position)
        self.loss_sum += self.loss
        self.position += 1

    def state(self) -> dict[str, Tensor]:
        """All that a step changes. The tensors are the live ones, but for the generator's state."""
        device = self.model.device
        generator = (
            torch.get_rng_state()
            if device.type == "cpu"
            else torch.get_device_module(device).get_rng_state(device)
        )
        return {
            **self.model.state_dict(prefix="model."),
            **{f"adam.{name}": tensor for name, tensor in self.optimizer.state.items()},
            "position": self.position,
            "loss_sum": self.loss_sum,
            f"generator.{device.type}": generator,
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Copy `state` in place. A generator's state fits only the kind of device that it came from."""
        device = self.model.device
        for name, tensor in self.state().items():
            if not name.startswith("generator."):
                tensor.copy_(state[name])
            elif name in state and device.type == "cpu":
                torch.set_rng_state(state[name])
            elif name in state:
                torch.get_device_module(device).set_rng_state(state[name], device)
        self.optimizer.round_weights()

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Kernels must be compiled, and libraries set up, by a real step outside the graph. It is then undone.
        before = {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.run()
        torch.cuda.current_stream().wait_stream(stream)
        gc.collect()  # an earlier run's graph, freed during the capture, would abort it
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.run()
        self.restore(before)
        return graph
