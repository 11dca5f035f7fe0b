"""The wiring between an operation's kernels and PyTorch: autograd, and operators for `torch.compile`.

An operation states one call as a flat named tuple, its *problem*, with the differentiable fields first. Each
backend with kernels is a module of the operation's package, which is imported on first use and follows
`Kernels`.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol, cast, get_type_hints

import torch
from torch import Tensor

from fastkge_kernels.common import private
from fastkge_kernels.common.buffers import taking_from
from fastkge_kernels.common.compiling import compiling

Gradients = Sequence[Tensor | None]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    list[int]: "SymInt[]",
    int: "SymInt",
    float: "float",
    bool: "bool",
}  # anything else is a choice among strings


class Kernels(Protocol):
    def allocate(self, problem: Any, saving: bool) -> list[Tensor]:
        """The unwritten results, then what the backward pass needs if `saving`. It reads no values."""

    def forward(self, problem: Any, outputs: list[Tensor], saving: bool) -> None:
        """Fill what `allocate` made."""

    def backward(self, problem: Any, grads: Gradients, saved: list[Tensor]) -> Gradients:
        """For the results' `grads`, those of the differentiable tensors, with lists spread out."""


class Operator:
    """`fastkge::NAME` and `fastkge::NAME_backward`. Calls that nothing traces skip the dispatcher.

    differentiable  how many of the problem's leading fields have gradients
    updates         the fields that are changed in place; the backward pass gets None for them
    results         how many of the outputs the caller gets
    saves_results   whether they begin `saved`
    reference       gives gradients that can be differentiated again; without it, asking for those is an error
    """

    def __init__(
        self,
        problem: type[Any],
        *,
        differentiable: int = 0,
        updates: Sequence[str] = (),
        results: int = 1,
        saves_results: bool = False,
        reference: Callable[[Any], Any] | None = None,
    ) -> None:
        self._problem, self._package = problem, problem.__module__.rpartition(".")[0]
        self._differentiable, self._results = differentiable, results
        self._reference = reference
        self._first_saved = 0 if saves_results else results
        self._updated = [problem._fields.index(name) for name in updates]
        kinds = {name: _SCHEMA_TYPES.get(kind, "str") for name, kind in get_type_hints(problem).items()}
        self._tensor_fields = sum(kind.startswith("Tensor") for kind in kinds.values())  # they come first
        name = f"fastkge::{self._package.rpartition('.')[2]}"

        def arguments(updated: str) -> str:
            return ", ".join(
                f"{updated.format(n) if n in updates else kind} {n}" for n, kind in kinds.items()
            )

        # `torch.compile` takes no operator that both updates tensors and returns a list. So one with results
        # leaves its inputs alone, and returns their new values too.
        if results:
            schema = f"(str backend, bool saving, {arguments('Tensor')}) -> Tensor[]"
            self._traced = _define(name, schema, self._forward_on_copies, self._allocate_with_copies)
        else:
            schema = f"(str backend, bool saving, {arguments('Tensor(a_{}!)?')}) -> ()"
            self._traced = _define(
                name, schema, lambda *given: self._forward(*given) or None, lambda *_: None
            )
        if differentiable:
            schema = f"(str backend, Tensor?[] grads, Tensor[] saved, {arguments('Tensor?')}) -> Tensor[]"
            self._traced_backward = _define(
                f"{name}_backward", schema, self._own_gradients, self._new_gradients
            )

    def on(self, *backends: str) -> dict[str, Callable[[Any], Any]]:
        """Entries for `dispatch`."""
        return {backend: partial(self.run, backend) for backend in backends}

    def run(self, backend: str, problem: Any) -> Any:
        """The result, or a tuple of them."""
        weights = _spread(problem[: self._differentiable])
        if torch.is_grad_enabled() and any([each is not None and each.requires_grad for each in weights]):
            results = _Differentiable.apply(self, backend, _lengths(problem), *_spread(problem))
        else:
            results = tuple(self.outputs(backend, False, problem)[: self._results])
        return results[0] if self._results == 1 else results

    def outputs(self, backend: str, saving: bool, fields: Sequence[Any]) -> list[Tensor]:
        if not private.is_traced():
            outputs = self._forward(backend, saving, *fields)
            for tensor in _spread([fields[place] for place in self._updated]):
                if tensor is not None and not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
            return outputs
        found: list[Tensor] = self._traced(backend, saving, *fields) or []
        for place, updated in zip(self._updated, found, strict=False):
            fields[place].copy_(updated)
        return found[len(self._updated) :]

    def gradients(self, backend: str, grads: Gradients, saved: list[Tensor], fields: list[Any]) -> Gradients:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # create_graph=True
            return self._differentiable_gradients(grads, fields)
        if not private.is_traced():
            return self._kernels(backend).backward(self._problem(*fields), grads, saved)
        found = iter(self._traced_backward(backend, list(grads), saved, *fields))
        return [None if weight is None else next(found) for weight in _spread(fields[: self._differentiable])]

    def _differentiable_gradients(self, grads: Gradients, fields: list[Any]) -> Gradients:
        if self._reference is None:
            raise RuntimeError(
                f"{self._package} has second derivatives only on the torch and reference backends"
            )
        # Views, so that two fields that are one tensor each get their own gradient.
        lengths, count = _lengths(fields), len(_spread(fields[: self._differentiable]))
        flat = _spread(fields)
        weights = flat[:count] = [each if each is None else each.view_as(each) for each in flat[:count]]
        results = self._reference(self._problem(*_regroup(flat, lengths)))
        pairs = zip(results if self._results > 1 else [results], grads, strict=True)
        seeds = {root: seed for root, seed in pairs if root is not None and seed is not None}
        wanted = [each for each in weights if each is not None and each.requires_grad]
        grads = torch.autograd.grad(
            list(seeds), wanted, list(seeds.values()), create_graph=True, allow_unused=True
        )
        found = dict(zip(wanted, grads, strict=True))
        return [found.get(each) for each in weights]

    def _kernels(self, backend: str) -> Kernels:
        return _import(f"{self._package}.{backend}")

    def _forward(self, backend: str, saving: bool, *fields: Any) -> list[Tensor]:
        kernels, problem = self._kernels(backend), self._problem(*fields)
        outputs = kernels.allocate(problem, saving)
        kernels.forward(problem, outputs, saving)
        return outputs

    def _forward_on_copies(self, backend: str, saving: bool, *given: Any) -> list[Tensor]:
        copies = {place: given[place].clone(memory_format=torch.contiguous_format) for place in self._updated}
        fields = [copies.get(place, each) for place, each in enumerate(given)]
        return [*copies.values(), *self._forward(backend, saving, *fields)]

    def _allocate_with_copies(self, backend: str, saving: bool, *fields: Any) -> list[Tensor]:
        copies = [fields[place].new_empty(fields[place].shape) for place in self._updated]
        with taking_from(None):  # these tensors are fake
            return [*copies, *self._kernels(backend).allocate(self._problem(*fields), saving)]

    def _new_gradients(
        self, backend: str, grads: Gradients, saved: list[Tensor], *fields: Any
    ) -> list[Tensor]:
        return [
            each.new_empty(each.shape) for each in _spread(fields[: self._differentiable]) if each is not None
        ]

    def _own_gradients(
        self, backend: str, grads: Gradients, saved: list[Tensor], *fields: Any
    ) -> list[Tensor]:
        """An operator's results are as its fake ones say, and share no memory."""
        found = self._kernels(backend).backward(self._problem(*fields), grads, saved)
        pairs = zip(_spread(fields[: self._differentiable]), found, strict=True)
        return [
            gradient.to(
                weight.dtype, copy=gradient.untyped_storage().nbytes() != gradient.nbytes
            ).contiguous()
            for weight, gradient in pairs
            if weight is not None and gradient is not None
        ]


class _Differentiable(torch.autograd.Function):
    """`register_autograd` refuses an operator that updates its inputs, as batch norm does."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, backend: str, lengths: list[int | None], *flat: Any) -> Any:
        fields = _regroup(flat, lengths)
        outputs = operator.outputs(backend, True, fields)
        kept = [None if place in operator._updated else each for place, each in enumerate(fields)]
        tensors = _spread(kept[: operator._tensor_fields])
        ctx.save_for_backward(*tensors, *outputs[operator._first_saved :])
        ctx.set_materialize_grads(False)
        ctx.call = operator, backend, lengths, len(tensors), _spread(kept[operator._tensor_fields :])
        return tuple(outputs[: operator._results])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, backend, lengths, count, settings = ctx.call
        tensors = ctx.saved_tensors
        fields = _regroup([*tensors[:count], *settings], lengths)
        given = any([grad is not None for grad in grads])
        found = operator.gradients(backend, grads, list(tensors[count:]), fields) if given else []
        return None, None, None, *found, *[None] * (count + len(settings) - len(found))


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    torch.library.define(name, schema)
    torch.library.impl(name, "CompositeExplicitAutograd", real)
    torch.library.register_fake(name, fake)
    return getattr(torch.ops.fastkge, name.partition("::")[2]).default


@cache
def _import(module: str) -> Kernels:
    with compiling():
        return cast(Kernels, importlib.import_module(module))


def _spread(fields: Sequence[Any]) -> list[Any]:
    return [each for field in fields for each in (field if isinstance(field, list) else [field])]


def _lengths(fields: Sequence[Any]) -> list[int | None]:
    return [len(each) if isinstance(each, list) else None for each in fields]


def _regroup(flat: Sequence[Any], lengths: list[int | None]) -> list[Any]:
    items = iter(flat)
    return [next(items) if length is None else [next(items) for _ in range(length)] for length in lengths]
