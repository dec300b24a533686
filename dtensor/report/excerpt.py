"""Cuts the ops around a decision out of a large plan, as a graph whose borders keep their layouts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from dtensor.ir.aliases import is_handle
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Op, Value, new_op, new_value
from dtensor.ir.trees import Tree
from dtensor.passes.planning.flow import Node
from dtensor.report.origins import Origins, annotation_of, output_index
from expanders.core.signature import signature
from layouts import Layout

SIZE = 150


class Excerpt:
    """A value keeps its name in the excerpt. What the rest of the plan takes from it is a result, in that layout."""

    def __init__(self, origins: Origins, centre: Sequence[Node]) -> None:
        self.origins, self.plan, self.scope, self.mesh = origins, origins.plan, centre[0].scope, centre[0].mesh
        near = (step.node for step in itertools.islice(origins.walk(centre, None), SIZE + len(centre)))
        self.nodes = {node for node in near if self._may_change(node)}
        self._ordered = [node for node in self.plan.choices if node in self.nodes]

    def _may_change(self, node: Node) -> bool:
        values = node.values
        if node.scope is not self.scope or node.mesh is not self.mesh or any(map(is_handle, values)):
            return False
        if node.op is None:  # a lone input or result
            return len(values) == 1 and (not node.operands or output_index(self.plan, node) is not None)
        layouts = sum(self.plan.choices[node][:2], ())
        return not node.sig.expander.has_effects and all(layout.mesh is node.mesh for layout in layouts)

    def graph(self, edits: Mapping[Node, Layout]) -> tuple[Graph, dict[Node, Value | int]]:
        """With each node in `edits` annotated anew. Also gives the value, or the result, that each node became."""
        plan, origins = self.plan, self.origins
        body, results = Block(), list[Value]()
        annotations: dict[str, Layout | None] = {}
        copies: dict[Value, Value] = {}
        became: dict[Node, Value | int] = {}

        def enter(x: Value, layout: Layout | None) -> Value:
            body.args.append(new_value(x.type, None, x.name or f"#{len(body.args)}"))
            annotations[body.args[-1].name] = layout
            return body.args[-1]

        def leave(x: Value, layout: Layout | None) -> int:
            annotations[f"out{len(results)}"] = layout
            results.append(fetch(x))
            return len(results) - 1

        def copy(op: Op) -> Op:
            body.ops.append(twin := new_op(op.sig, [fetch(x) for x in op.operands], op.id, op.location))
            for old, new in zip(op.results, twin.results, strict=True):
                new.label, copies[old] = old.label, new
            return twin

        def fetch(x: Value) -> Value:
            if x not in copies:
                if x.op and x in origins.views:
                    copy(x.op)
                else:
                    copies[x] = enter(x, plan.made[x])
            return copies[x]

        for node in self._ordered:
            layout = edits.get(node) or annotation_of(node)
            if node.op is None and node.operands:
                became[node] = leave(node.operands[0], layout)
            elif node.op is None:
                became[node] = copies[node.results[0]] = enter(node.results[0], layout)
            else:
                twin = copy(node.op)
                if node in edits:
                    x = twin.results[0]
                    pinned = signature("relayout", (x.type,), {"layout": layout})
                    if twin.kind == "relayout":
                        twin.sig = pinned
                    else:
                        body.ops.append(new_op(pinned, [x], twin.id))
                        copies[node.results[0]] = body.ops[-1].results[0]
                        copies[node.results[0]].label = x.name
                    became[node] = copies[node.results[0]]
        for x in [x for x in copies if x not in origins.views]:
            for wanted in dict.fromkeys(use.layout for use in origins.uses(x) if use.user not in self.nodes):
                leave(x, wanted)
        body.results = results
        graph = Graph(body, Tree.flat(len(body.args)), Tree.flat(len(results)), plan.graph.next_id)
        graph.annotations = {name: layout for name, layout in annotations.items() if layout}
        return graph, became
