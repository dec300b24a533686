"""Finds the elementwise regions that are not contested, so that Settle need not weigh them.

An optimizer's update is the common one: it ends in several results that are annotated with one layout, starts
from inputs in that layout, and takes in just one other tensor. That tensor has to reach the layout anyway, and
moving it first is never dearer than moving what is made from it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dtensor.ir.ops import Value
from dtensor.passes.columns import Candidates, candidates_of
from dtensor.passes.flow import Flow, Node, tie_signature
from expanders.core.expander import Strategy
from expanders.core.signature import Types
from layouts import Layout


class _Region:
    """A set of a union-find forest."""

    __slots__ = ("layout", "nodes", "parent", "results")

    def __init__(self, layout: Layout, result: Node) -> None:
        self.layout, self.parent, self.results = layout, self, 1
        self.nodes = [result]

    def root(self) -> _Region:
        while self.parent is not self:
            self = self.parent
        return self

    def join(self, other: _Region) -> _Region:
        small, large = (self, other) if len(self.nodes) < len(other.nodes) else (other, self)
        small.parent = large
        large.nodes += small.nodes
        large.results += small.results
        return large


class Anchors(NamedTuple):
    settled: dict[Node, Candidates]  # the nodes of the regions, and the inputs that only they use
    contested: Sequence[Node]  # the other nodes, then a stand-in for each thing that a region takes from them


def find_anchors(flow: Flow) -> Anchors:
    users: dict[Value, list[_Region]] = {}  # for values that, so far, only regions use
    shared: set[Value] = set()
    inputs: dict[Value, Node] = {}
    regions: list[_Region] = []
    for node in reversed(flow.nodes):
        if node.op is None and not node.operands:
            if len(node.results) == 1:
                inputs[node.results[0]] = node
            continue
        region = None
        if not node.results:
            if (layout := node.sig.attrs.get("layout")) and layout.dims and not layout.open and _is_result(node, flow):
                regions.append(region := _Region(layout, node))
        elif node.sig.expander.is_elementwise and node.results[0] in users and node.results[0] not in shared:
            region = _enter(node, users[node.results[0]])
        if region is None:
            shared.update(node.operands)
            continue
        for x in node.operands:
            if x.type.rank:
                users.setdefault(x, []).append(region)
    anchored: dict[Node, Candidates] = {}
    stand_ins: dict[tuple[Value, Layout], Node] = {}
    for region in regions:
        if region.parent is not region or region.results == 1:
            continue
        layout, inside = region.layout, {x for node in region.nodes for x in node.results}
        outside = {x: node for node in region.nodes for x in node.operands if x not in inside}
        given = [x for x in outside if x in inputs and inputs[x].sig.attrs.get("layout") is layout]
        if sum([x.type.rank > 0 for x in outside]) > len(given) + 1:
            continue
        for node in region.nodes:
            anchored[node] = _only(layout, node.sig.operands, len(node.results))
        for x in given:
            del outside[x]
            if x not in shared and all(user.root() is region for user in users[x]):
                anchored[inputs[x]] = _only(layout, (), 1)
        for x, node in outside.items():
            wanted = layout if x.type.rank else Layout.whole(layout.mesh, 0)
            if (x, wanted) not in stand_ins:
                sig = tie_signature((x.type,), (), wanted, False)
                stand_ins[x, wanted] = Node(sig, [x], (), node.mesh, node.scope, node.op, node.slots)
    return Anchors(anchored, [node for node in flow.nodes if node not in anchored] + list(stand_ins.values()))


@functools.cache
def _only(layout: Layout, operands: Types, result_count: int) -> Candidates:
    """An elementwise op or a tie, in one layout."""
    layouts = tuple([layout if x.rank else Layout.whole(layout.mesh, 0) for x in operands])
    return candidates_of((Strategy(layouts, (layout,) * result_count),), ())


def _is_result(node: Node, flow: Flow) -> bool:
    return len(node.slots) == 1 and node.slots[0][0] is flow.root.block


def _enter(node: Node, users: list[_Region]) -> _Region | None:
    """Add `node` to its users' region, if they agree on a layout and moving after it would be no cheaper."""
    region, nbytes = users[0].root(), node.sig.results[0].nbytes
    if any(user.layout is not region.layout for user in users) or max([t.nbytes for t in node.sig.operands]) > nbytes:
        return None
    for user in users[1:]:
        if (other := user.root()) is not region:
            region = region.join(other)
    region.nodes.append(node)
    return region
