"""Copies a per-device program op by op, for the lowerings to change as it goes."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

from dtensor.ir.builder import Builder
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Op, Value, new_op, new_value
from dtensor.ir.trees import Tree
from dtensor.passes.rewriting.dead_code import remove_dead_code
from dtensor.program import Program
from expanders.core.signature import Signature
from layouts import Layout, Mesh, TensorType


class Port(NamedTuple):
    """An input or a result of a lowered program."""

    whole: TensorType
    layout: Layout
    name: str = ""

    @property
    def shard(self) -> TensorType:
        return self.layout.local_type(self.whole)


class Copier(Builder, abc.ABC):
    """New ops take the id, line and origin of `current`, the op that they stand for."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.values: dict[Value, Value] = {}
        self.current: Op | None = None

    @abc.abstractmethod
    def lower(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Add what stands for `op`."""

    def add(self, sig: Signature, operands: Sequence[Value], regions: tuple[Block, ...] = ()) -> Sequence[Value]:
        at = self.current
        op_id, location, origin = (at.id, at.location, at.origin) if at else (0, None, None)
        op = new_op(sig, operands, op_id, location, self.cluster, regions, origin)
        self.block.ops.append(op)
        return op.results

    def copy_ops(self, ops: Sequence[Op]) -> None:
        outer = self.current
        for op in ops:
            self.current, operands = op, [self.values[x] for x in op.operands]
            if op.kind in ("call", "parallel_execute"):
                results = self.inline_regions(op, operands)
            else:
                results = self.lower(op, operands)
            self.values.update(zip(op.results, results, strict=True))
        self.current = outer

    def inline_regions(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return [x for region in op.regions for x in self.inline(region, operands)]

    def inline(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        self.values.update(zip(block.args, args, strict=True))
        self.copy_ops(block.ops)
        return [self.values[x] for x in block.results]

    def lowered(self, mesh: Mesh, inputs: Sequence[Port], outputs: Sequence[Port]) -> Program:
        """The program of `body`. Its graph has only the inputs and the results."""
        remove_dead_code(self.body)
        border = Block(new_value(port.whole, None, port.name) for port in inputs)
        border.results = [new_value(port.whole) for port in outputs]
        trees = Tree.flat(len(inputs)), Tree.flat(len(outputs))
        graph = Graph(border, *trees, 0, self.program.graph.name, mesh, names={x.name: x for x in border.args})
        return self.program.lowered_to(graph, self.body, [p.layout for p in inputs], [p.layout for p in outputs])


def ports_of(program: Program) -> tuple[list[Port], list[Port]]:
    inputs = zip(program.graph.inputs, program.input_layouts, strict=True)
    outputs = zip(program.graph.body.results, program.output_layouts, strict=True)
    return [Port(x.type, layout, x.name) for x, layout in inputs], [Port(x.type, layout) for x, layout in outputs]
