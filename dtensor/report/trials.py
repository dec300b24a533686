"""Tries another annotation by planning again: the whole graph if it is small, or else the ops around it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Value
from dtensor.passes.expansion.accounting import Cost
from dtensor.passes.expansion.expand import expand
from dtensor.passes.planning.flow import Flow, Node
from dtensor.passes.planning.propagate import partition, settle
from dtensor.passes.rewriting.simplify import simplify
from dtensor.program import Program
from dtensor.report.excerpt import Excerpt
from dtensor.report.origins import Origins, node_name
from dtensor.report.text import counted
from expanders.core.registry import EXPANDERS
from expanders.core.signature import signature
from layouts import DTensorError, Layout

MAX_REPLANNED_NODES = 2000


class Outcome(NamedTuple):
    """The program of a trial, how its cost differs, and the layout that the edited value has in it."""

    program: Program
    change: Cost
    layout: Layout


class Trials:
    """`centre` holds the nodes in question; the first says which block and mesh an excerpt is cut from."""

    def __init__(self, origins: Origins, centre: Sequence[Node]) -> None:
        self.origins, self.plan = origins, origins.plan
        is_small = len(self.plan.flow.nodes) <= MAX_REPLANNED_NODES
        self.excerpt = None if is_small else Excerpt(origins, centre)

    @property
    def method(self) -> str:
        if not self.excerpt:
            return "tried by planning again"
        each = "" if self.excerpt.scope is self.plan.flow.root else ", for each run of their region"
        return f"tried on the {counted(len(self.excerpt.nodes), 'op')} around it{each}, with the rest held as it is"

    @functools.cached_property
    def baseline(self) -> Program:
        return self._planned(self.excerpt.graph({})[0]) if self.excerpt else self.plan.program

    def can_annotate(self, node: Node) -> bool:
        """Whether the user's graph knows the node's value by name. Inlined and rewritten ops have new names."""
        known = self._source_values.get(node_name(self.plan, node))
        return known is not None and known.type is (node.results or node.operands)[0].type

    @functools.cached_property
    def _source_values(self) -> dict[str, Value]:
        source = self.plan.source
        wanted = {node.op.id for node in self.excerpt.nodes if node.op} if self.excerpt else None
        ops = (op for op in source.body.walk() if wanted is None or op.id in wanted)
        return {x.name: x for op in ops for x in op.results} | source.names | dict(source.outputs)

    def is_constraint(self, node: Node) -> bool:
        """Whether the node is a relayout in the user's code, which only an edit there can change."""
        return node.sig.kind == "relayout" and node_name(self.plan, node) not in self.plan.graph.annotations

    def siblings(self, node: Node) -> str | None:
        """A glob for the same value in every layer, if names that differ only in their numbers give one."""
        source, name = self.plan.source, node_name(self.plan, node)
        if self.excerpt or name not in source.names:
            return None
        own = source.names[name].type, source.annotations.get(name)
        for pattern in dict.fromkeys([re.sub(r"\d+", "*", name), re.sub(r"\d+", "*", name, count=1)]):
            found = source.find(pattern) if pattern != name and "[" not in name else {}
            if len(found) > 1 and all((x.type, source.annotations.get(key)) == own for key, x in found.items()):
                return pattern
        return None

    def run(self, node: Node, layout: Layout, pattern: str | None = None) -> Outcome | None:
        """With the node's value, or all that `pattern` matches, in `layout`. None if that cannot be planned."""
        if len(node.results) > 1 and node.op:
            return None
        try:
            tried = self._on_excerpt(self.excerpt, node, layout) if self.excerpt else self._whole(node, layout, pattern)
        except DTensorError:
            return None
        if tried is None:
            return None
        change = Cost(*(new - old for new, old in zip(tried[0].cost, self.baseline.cost, strict=True)))
        return Outcome(tried[0], change._replace(peak_bytes=0) if self.excerpt else change, tried[1])

    def _whole(self, node: Node, layout: Layout, pattern: str | None) -> tuple[Program, Layout] | None:
        name = node_name(self.plan, node)
        if self.is_constraint(node):
            graph = simplify(self.plan.source)
            for op in graph.body.walk():
                if op.results and op.results[0].name == name:
                    op.sig = signature("relayout", op.sig.operands, {"layout": layout})
                    graph.names[name] = op.results[0]
        elif self.can_annotate(node):
            graph = self.plan.source.copy().annotate(pattern or name, layout)
        else:
            return None
        program = partition(graph, **self.plan.options)
        return program, program.plan.layout(name)

    def _on_excerpt(self, excerpt: Excerpt, node: Node, layout: Layout) -> tuple[Program, Layout] | None:
        if node not in excerpt.nodes or not (self.is_constraint(node) or self.can_annotate(node)):
            return None
        graph, became = excerpt.graph({node: layout})
        program, edited = self._planned(graph), became[node]
        return program, program.output_layouts[edited] if isinstance(edited, int) else program.plan.made[edited]

    def _planned(self, graph: Graph) -> Program:
        assert self.excerpt
        variants = {kind: name for kind, name in self.plan.options.items() if kind in EXPANDERS}
        return expand(settle(graph, Flow(graph, self.excerpt.mesh), self.plan.model, variants, {})[0])
