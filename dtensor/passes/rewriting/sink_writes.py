"""sink-resource-writes: store a parallel region's result from inside that region. It edits a graph just made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dtensor.ir.aliases import accesses, handle_sources
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Op, Value
from expanders.core.signature import signature


def sink_resource_writes(graph: Graph) -> None:
    sinker = _Sinker(graph)
    for block in sinker.blocks:
        for op in [op for op in block.ops if op.kind == "parallel_execute"]:
            sinker.sink_into(op, block)


class _Sinker:
    def __init__(self, graph: Graph) -> None:
        ops = list(graph.body.walk())
        self.graph, self.sources = graph, handle_sources(graph.body)
        self.blocks = [graph.body, *(region for op in ops for region in op.regions)]
        self.uses = Counter([x for op in ops for x in op.operands] + [x for b in self.blocks for x in b.results])

    def sink_into(self, parallel: Op, block: Block) -> None:
        inner = [(region, x) for region in parallel.regions for x in region.results]
        produced = dict(zip(parallel.results, inner, strict=True))
        start = block.ops.index(parallel) + 1
        passed: list[Op] = []
        late = set(parallel.results)
        for op in block.ops[start:]:
            if op.kind == "assign_variable" and op.operands[1] in produced:
                handle, result = op.operands
                region, value = produced[result]
                siblings = [other for sibling in parallel.regions if sibling is not region for other in sibling.ops]
                if self.uses[result] == 1 and handle not in late and not self.may_access(passed + siblings, handle):
                    op.operands = (handle, value)
                    region.ops.append(op)
                    self.uses.update({result: -1, value: 1})
                    continue
            passed.append(op)
            late.update(op.results)
        if len(passed) < len(block.ops) - start:
            block.ops[start:] = passed
            self.drop_unused_results(parallel)

    def drop_unused_results(self, parallel: Op) -> None:
        results = iter(parallel.results)
        for region in parallel.regions:
            self.uses.subtract(region.results)
            region.results = [x for x in region.results if self.uses[next(results)]]
            self.uses.update(region.results)
        parallel.results = tuple(x for x in parallel.results if self.uses[x])
        attrs = {**parallel.attrs, "counts": tuple(len(region.results) for region in parallel.regions)}
        parallel.sig = signature(parallel.sig.expander, (), attrs, tuple(x.type for x in parallel.results))

    def may_access(self, ops: Sequence[Op], handle: Value) -> bool:
        others = {source for _, other in accesses(ops) for source in self.sources[other]}
        return any(self.may_alias(a, b) for a in self.sources[handle] for b in others)

    def may_alias(self, a: Value, b: Value) -> bool:
        """A run may pass one variable for two arguments, unless their types or layouts rule that out."""
        if a.op or b.op:
            return a is b
        layouts = {layout for x in (a, b) if (layout := self.graph.annotations.get(x.name)) and not layout.open}
        return a.type is b.type and len(layouts) < 2
