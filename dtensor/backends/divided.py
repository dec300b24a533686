"""Runs a program on several meshes, as one program over the union of their devices."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from dtensor.backends.arguments import as_array, require_type
from dtensor.backends.engine import Engine, T, Visitor
from dtensor.backends.lowering.members import positions_in, stacked_layout
from dtensor.ir.ops import Value, new_value
from dtensor.sharded import ShardedArray, shard
from layouts import Array, Axes, Layout, Mesh, TensorType
from layouts.shards import unpack

if TYPE_CHECKING:
    from dtensor.backends.stateful import Runner
    from dtensor.program import Program


class _Part(Engine):
    """Some of an engine's devices. An array's data is a stack of shards, one for each device of the union."""

    def __init__(self, whole: Engine, union: Mesh) -> None:
        self.whole, self.union, self.is_leader = whole, union, whole.is_leader
        self.name = whole.name  # type: ignore[misc]

    def fetch(self, x: ShardedArray, axes: Axes) -> list[Array]:
        stack, mesh, at = self.whole.fetch(x.data, self.union.axes), x.layout.mesh, positions_in(self.union)
        return [stack[at[mesh.devices[position]]][0, ...] for position in mesh.groups(axes)[0].tolist()]

    def visit(self, arrays: Sequence[ShardedArray], visitor: Visitor) -> None:
        members = [[positions_in(self.union)[device] for device in x.layout.mesh.devices] for x in arrays]
        self.whole.visit([x.data for x in arrays], functools.partial(_visit_members, visitor, members))

    def exchange(self, message: T) -> list[T]:
        return self.whole.exchange(message)

    def distribute(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("a part only holds results; the whole engine places and runs")

    execute = distribute


_part_of = functools.lru_cache(maxsize=16)(_Part)


def _visit_members(visitor: Visitor, members: list[list[int]], held: Sequence[Mapping[int, Array]]) -> object:
    arrays = zip(members, held, strict=True)
    return visitor([{i: stack[at][0, ...] for i, at in enumerate(own) if at in stack} for own, stack in arrays])


def run_divided(
    program: Program, arguments: Sequence[Any], engine: str | None, poisoned: bool, run: Runner
) -> list[ShardedArray]:
    """`run` runs the form on one mesh."""
    united = program.united
    engine = engine or next((x.engine for x in arguments if isinstance(x, ShardedArray)), None)
    inputs = zip(arguments, program.graph.inputs, program.input_layouts, strict=True)
    stacks = run(united, [_stacked(*entry, united.mesh, poisoned) for entry in inputs], engine, poisoned)
    outputs = zip(stacks, program.graph.body.results, program.output_layouts, strict=True)
    return [_unstacked(stack, x.type, layout) for stack, x, layout in outputs]


def place_for(program: Program, array: Array, layout: Layout, engine: str) -> ShardedArray:
    """`array` on the devices of `engine`, as runs of `program` take it."""
    union, whole = program.plain.mesh, new_value(TensorType(array.shape, array.dtype))
    held = layout if layout.mesh is union else stacked_layout(union, layout.rank)
    return _unstacked(shard(_stacked(array, whole, layout, union, False), held, engine), whole.type, layout)


def _unstacked(stack: ShardedArray, whole: TensorType, layout: Layout) -> ShardedArray:
    union = stack.layout.mesh
    return stack if layout.mesh is union else ShardedArray(whole, layout, _part_of(stack.home, union), stack)


def _stacked(argument: Any, value: Value, layout: Layout, union: Mesh, poisoned: bool) -> Any:
    if layout.mesh is union:
        return argument
    if isinstance(argument, ShardedArray):
        require_type(argument, value.name, value.type)
        if isinstance(argument.home, _Part) and argument.layout is layout and argument.home.union is union:
            return argument.data
    stack = np.zeros((union.size, *layout.local_shape(value.shape)), value.dtype)
    stack[[positions_in(union)[device] for device in layout.mesh.devices]] = unpack(
        as_array(argument, value), layout, poisoned
    )
    return stack
