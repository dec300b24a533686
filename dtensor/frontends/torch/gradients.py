"""The joint forward and backward graph.

Autograd is traced once for each distinct call, and the backward halves are chained here in reverse order. So the
gradient formulas are PyTorch's own, and each backward op keeps the module and the line of its forward one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dtensor.frontends.numpy import Tracer, active, as_value
from dtensor.frontends.numpy.operands import Tensor
from dtensor.frontends.torch.calls import Call, Unsupported
from dtensor.frontends.torch.lowering import Lowering, decomposed, traced
from dtensor.frontends.torch.restated import restatement
from dtensor.frontends.torch.sizes import Sizes
from dtensor.frontends.torch.stamps import Renaming, Stamp
from dtensor.frontends.torch.tensors import meta_tensor
from dtensor.ir.ops import Location, Value
from layouts import TensorType
from layouts.types import kind_of


class _Joint(NamedTuple):
    """`backward` takes a gradient for each result that has one, and gives one for each tracked operand."""

    forward: Stamp
    backward: Stamp


class _Step(NamedTuple):
    backward: Stamp
    saved: Renaming
    operands: list[Tracer]  # the tracked ones
    results: list[Tracer | None]
    location: Location | None


class Differentiation(Lowering):
    """Lowers a graph, and keeps a tape of the ops that depend on `parameters`."""

    def __init__(self, sizes: Sizes, base_key: Callable[[], Tensor], parameters: Iterable[Tracer]) -> None:
        super().__init__(sizes, base_key, {})
        self.tracked = {id(x): x for x in parameters}  # by identity, since detach gives the same value
        self.joints: dict[tuple[Call, tuple[bool, ...]], _Joint | torch.fx.GraphModule | None] = {}
        self.tape: list[_Step] = []

    def call(self, call: Call, tensors: list[Tracer]) -> list[Tracer | None]:
        tracked = tuple([id(x) in self.tracked for x in tensors])
        if any(tracked) and any(map(_is_inexact, call.outs)):
            if (call, tracked) not in self.joints:
                self.joints[call, tracked] = self._joint_or_parts(call, [x.type for x in tensors], tracked)
            if isinstance(joint := self.joints[call, tracked], torch.fx.GraphModule):
                return list(self.run(joint, tensors))
            if joint:
                saved: Renaming = {}
                results = self.apply(joint.forward, tensors, saved)
                self.tracked |= {
                    id(x): x for x, g in zip(results, joint.backward.inputs, strict=True) if g and x is not None
                }
                operands = [x for x, is_tracked in zip(tensors, tracked, strict=True) if is_tracked]
                self.tape.append(_Step(joint.backward, saved, operands, results, active().location))
                return results
        return super().call(call, tensors)

    @contextlib.contextmanager
    def region(self, operands: Sequence[Any], repeats: bool) -> Iterator[None]:
        if any(id(x) in self.tracked for x in operands):
            raise Unsupported("gradients do not pass through branches and loops")
        with super().region(operands, repeats):
            yield

    def _joint_or_parts(self, call: Call, types: list[TensorType], tracked: tuple[bool, ...]) -> Any:
        """Where the backward op cannot be lowered, the ops that the call decomposes into go on the tape instead."""
        if restatement(call.op):
            with contextlib.suppress(Unsupported):
                return decomposed(call, types)
        try:
            return self._joint(call, types, tracked)
        except Unsupported as error:
            self.stamp(call, types)  # what a rule refuses stays refused
            with contextlib.suppress(Unsupported):
                module = decomposed(call, types)
                if all(node.target is not call.op for node in module.graph.nodes):
                    return module
            raise error

    def _joint(self, call: Call, types: list[TensorType], tracked: tuple[bool, ...]) -> _Joint | None:
        """None if no result has a gradient."""
        examples = [meta_tensor(t).requires_grad_(flag) for t, flag in zip(types, tracked, strict=True)]
        seeds = [t for t in call.outs if t]
        has_gradient: list[bool] = []

        def both_passes(*tensors: torch.Tensor) -> list[Any]:
            operands, given = tensors[: len(types)], iter(tensors[len(types) :])
            with torch.enable_grad():
                results = call.run(call.op, operands)
            pairs = [(y, t and next(given)) for y, t in zip(results, call.outs, strict=True)]
            has_gradient[:] = [y is not None and y.requires_grad for y in results]
            if not any(has_gradient):
                return []
            ys, gs = zip(*[pair for pair, flag in zip(pairs, has_gradient, strict=True) if flag], strict=True)
            xs = [x for x, flag in zip(operands, tracked, strict=True) if flag]
            gradients = torch.autograd.grad(
                ys, xs, [g.to(y.dtype) for y, g in zip(ys, gs, strict=True)], allow_unused=True
            )
            return [*results, *gradients]

        def lower(inner: Lowering, tensors: list[Tracer]) -> list[Value | None]:
            results = inner.run_nested(traced(both_passes, [*examples, *map(meta_tensor, seeds)]), tensors)
            return [None if x is None else as_value(x, t and t.dtype) for x, t in zip(results, wanted, strict=False)]

        wanted = [*call.outs, *(t for t, flag in zip(types, tracked, strict=True) if flag)]
        both, count = self.record([*types, *seeds], lower), len(call.outs)
        if not both.results:
            return None
        forward = Stamp.of([*both.inputs[: len(types)], both.inputs[-1]], both.ops, both.results[:count])
        given, done = iter(both.inputs[len(types) :]), set(forward.ops)
        inputs = [
            x if flag else None
            for x, flag in zip([next(given) if t else None for t in call.outs], has_gradient, strict=True)
        ]
        return _Joint(forward, Stamp.of(inputs, [op for op in both.ops if op not in done], both.results[count:]))

    def gradients(self, loss: Tracer, parameters: Sequence[Tracer]) -> list[Value]:
        """Zeros for a parameter that the loss does not depend on."""
        trace = active()
        totals = {id(loss): trace.full(loss.shape, 1, loss.dtype)}

        def total(x: Any) -> Value:
            return totals.get(id(x)) or trace.full(x.shape, 0, x.dtype)

        for step in reversed(self.tape):
            if any(id(y) in totals for y in step.results):
                trace.location = step.location
                seeds = [x and total(y) for x, y in zip(step.backward.inputs, step.results, strict=True)]
                for x, part in zip(step.operands, step.backward.apply(trace, seeds, step.saved), strict=True):
                    if part:
                        totals[id(x)] = trace.op("add", totals[id(x)], part) if id(x) in totals else part
        return list(map(total, parameters))


def _is_inexact(tensor: TensorType | None) -> bool:
    return tensor is not None and kind_of(tensor.dtype) in "fc"
