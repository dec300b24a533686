"""Gives a graph with `?` dimensions its actual shapes.

The graph is built again from its inputs on. Calls are inlined, since each may have shapes of its own, and
arithmetic on small constants is folded, so that the ops whose shape is an operand can be made static.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dtensor.ir.builder import Builder
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Function, Location, Op, Value, new_value
from dtensor.ir.verifier import all_compatible, compatible
from dtensor.limits import MAX_NESTING, MAX_OPS
from dtensor.passes.speed import gc_paused
from expanders.control import RegionOp
from expanders.core.expander import Expander
from expanders.core.signature import require, signature
from layouts import DTensorError, TensorType
from layouts.types import kind_of

_MAX_FOLDED_SIZE = 256
Values = dict[Value, Value]


@dataclasses.dataclass(eq=False, kw_only=True)
class Deferred(Expander):
    """An op that waits for its operands' shapes. `resolve(refiner, operands, regions)` appends what it stands for."""

    resolve: Callable[[Refiner, Sequence[Value], tuple[Block, ...]], Sequence[Value]]


def refine(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """The graph with static shapes, given those of its inputs by name or glob."""
    types = _input_types(graph, shapes)
    builder = Builder(graph.name, graph.mesh)
    inputs = [builder.input(x.name, types[x]) for x in graph.inputs]
    values = dict(zip(graph.inputs, inputs, strict=True))
    with gc_paused():
        builder.body.results = Refiner(builder, graph.functions).inline(graph.body, values)
    names = builder.names | {name: builder.label(values[x], name) for name, x in graph.names.items() if x in values}
    same_layout = graph.same_layout + builder.same_layout
    return graph.copy(body=builder.body, next_id=builder.next_id, functions={}, names=names, same_layout=same_layout)


def _input_types(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[Value, TensorType]:
    types = {x: x.type for x in graph.inputs}
    for pattern, shape in shapes.items():
        for name, x in graph.find(pattern).items():
            require(x in types, f"{name} is not an input", "Give the shapes of inputs only.")
            types[x] = type(x.type)(shape, x.dtype)
            if not compatible(types[x], x.type):
                raise DTensorError(
                    f"{name} is {x.type}, which cannot have the shape {list(types[x].shape)}",
                    "Keep its rank and its fixed sizes; only a `?` may change.",
                )
    if unknown := [x for x, given in types.items() if not given.is_static]:
        name, example = unknown[0].name, [8 if size < 0 else size for size in unknown[0].shape]
        raise DTensorError(
            f"the shape of {', '.join(map(repr, unknown[:8]))} is not known",
            f"Give it, as in shapes={{{name!r}: {example}}} or --shape {name}={','.join(map(str, example))}.",
        )
    return types


class Refiner:
    """Copies blocks into `builder`, with the types that their actual operands give."""

    def __init__(self, builder: Builder, functions: Mapping[str, Function]) -> None:
        self.builder, self.functions = builder, functions
        self.enclosing: list[str] = []  # the kinds of the ops whose regions are being copied
        self._groups: dict[int, list[Value]] = {}
        self._calling: list[str] = []
        self._budget = MAX_OPS

    def inline(self, body: Block, values: Values) -> list[Value]:
        """`run` a whole program."""
        builder = self.builder
        try:
            results = self.run(body, values)
        except RecursionError:
            raise DTensorError("calls and regions nest too deeply", "Flatten the program.") from None
        for members in self._groups.values():
            named = [x for x in dict.fromkeys(members) if x.op or x.label]
            for i, x in enumerate(named):
                builder.label(x, x.label or f"group{len(builder.same_layout)}.{i}")
            builder.same_layout.append(tuple(x.label for x in named))
        return results

    def tie(self, group: int, x: Value) -> None:
        """Let `x` share its layout with the others of its group."""
        self._groups.setdefault(group, []).append(x)

    def run(self, block: Block, values: Values, caller: Location | None = None) -> list[Value]:
        """Append the block's ops and return its results. `values` holds its arguments, and gains the rest."""
        self._budget -= len(block.ops)
        require(self._budget >= 0, f"inlining gives over {MAX_OPS:,} ops", "Roll repeated calls into a loop.")
        cluster = self.builder.cluster
        for op in block.ops:
            self.builder.location = location = op.location or caller
            self.builder.cluster = op.cluster or cluster
            try:
                results = self._copy(op, [values[x] for x in op.operands], values)
            except DTensorError as error:
                raise error.at(location) from None
            values.update(zip(op.results, results, strict=True))
        self.builder.cluster = cluster
        return [values[x] for x in block.results]

    def call(self, callee: str, operands: Sequence[Value]) -> list[Value]:
        """Inline a function."""
        require(callee in self.functions, f"there is no function @{callee}", "Define it.")
        require(callee not in self._calling, f"@{callee} calls itself", "Write the recursion as a loop.")
        require(len(self._calling) < MAX_NESTING, f"calls nest over {MAX_NESTING} deep", "Flatten the program.")
        body, location = self.functions[callee].body, self.builder.location
        given, declared = [x.type for x in operands], [x.type for x in body.args]
        if not all_compatible(given, declared):
            raise DTensorError(f"@{callee} takes {declared}, but is given {given}", "Check the shapes of the inputs.")
        self._calling.append(callee)
        results = self.run(body, dict(zip(body.args, operands, strict=True)), location)
        self._calling.pop()
        self.builder.location = location
        return results

    def _copy(self, op: Op, operands: list[Value], values: Values) -> Sequence[Value]:
        builder, expander = self.builder, op.sig.expander
        if op.kind == "call" and not op.regions:
            return self._call(op, operands)
        if op.kind == "while":
            return self._loop(op, operands, values)
        if op.kind == "cast":
            signature(expander, (operands[0].type,), op.attrs)  # checks the sizes
            return operands
        types = [x.type for x in operands] if op.kind == "call" else None
        self.enclosing.append(op.kind)
        regions = tuple([self._region(r, types or [x.type for x in r.args], values) for r in op.regions])
        self.enclosing.pop()
        if isinstance(expander, RegionOp):
            results = [[x.type for x in region.results] for region in regions]
            if op.kind == "parallel_execute":
                results = [[result for own in results for result in own]]
            if results.count(results[0]) != len(results):
                raise DTensorError(f"the branches give {results}", "Make their shapes agree.")
            return builder.region_op(op.kind, operands, regions, results[0], **op.attrs)
        if isinstance(expander, Deferred):
            return [self._folded(x) for x in expander.resolve(self, operands, regions)]
        given = tuple([x.type for x in operands])
        sig = op.sig if given == op.sig.operands else signature(expander, given, op.attrs)
        return [self._folded(x) for x in builder.add(sig, operands, regions)]

    def _call(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        callee = op.attrs["callee"]
        attrs = {**self.functions[callee].attributes, **op.attrs} if callee in self.functions else op.attrs
        if len(attrs) == 1:
            return self.call(callee, operands)

        def specialised(*args: Value) -> list[Value]:
            return self.call(callee, [self._same_constant(x) or arg for x, arg in zip(operands, args, strict=True)])

        region = self.builder.region([x.type for x in operands], specialised)
        return self.builder.region_op("call", operands, [region], [x.type for x in region.results], **attrs)

    def _same_constant(self, x: Value) -> Value | None:
        return self.builder.add(x.op.sig, ())[0] if x.op and constant_of(x) is not None else None

    def _loop(self, op: Op, init: list[Value], values: Values) -> Sequence[Value]:
        """A constant that the body hands on unchanged, as JAX does with dimension sizes, stays known."""
        body, types = op.regions[1], [x.type for x in init]
        fixed = {i: x for i, x in enumerate(init) if body.results[i] is body.args[i] and constant_of(x) is not None}
        self.enclosing.append(op.kind)
        regions = [self._region(region, types, values, fixed) for region in op.regions]
        self.enclosing.pop()
        after = [x.type for x in regions[1].results]
        if after != types:
            raise DTensorError(f"the loop turns {types} into {after}", "A carry must keep its shape.")
        results = self.builder.region_op("while", init, regions, types, **op.attrs)
        return [fixed.get(i, x) for i, x in enumerate(results)]

    def _region(
        self, region: Block, types: list[TensorType], values: Values, fixed: Mapping[int, Value] | None = None
    ) -> Block:
        location = self.builder.location
        with self.builder.inside(Block(map(new_value, types))) as block:
            values.update({x: (fixed or {}).get(i, block.args[i]) for i, x in enumerate(region.args)})
            block.results = self.run(region, values, location)
        self.builder.location = location
        return block

    def _folded(self, x: Value) -> Value:
        """`x` as a constant, if it could be part of a shape and its op's operands are constants."""
        op = x.op
        if op is None or not op.operands or len(op.results) != 1 or not 0 <= x.type.size <= _MAX_FOLDED_SIZE:
            return x
        if x.rank and kind_of(x.dtype) in "fc":
            return x
        expander, arrays = op.sig.expander, [constant_of(operand) for operand in op.operands]
        is_plain = expander.kernel and not expander.has_effects and op.kind != "relayout"
        if not is_plain or any(array is None for array in arrays):
            return x
        assert expander.kernel
        with np.errstate(all="ignore"):
            output = expander.kernel(*arrays, **op.attrs)
        return self.builder.constant(output[0] if isinstance(output, tuple | list) else output, x.dtype)


def constant_of(x: Value) -> Any:
    """The array that `x` holds if it is a constant, else None."""
    return x.op.attrs["value"].array if x.op and x.op.kind == "constant" else None
