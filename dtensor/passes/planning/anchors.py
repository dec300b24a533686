"""Finds the elementwise regions that are not contested, so that Settle need not weigh them.

An optimizer's update is the common one: it ends in several results that are annotated with one layout, starts
from inputs in that layout, and takes in just one other tensor. That tensor has to reach the layout anyway, and
moving it first is never dearer than moving what is made from it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dtensor.ir.ops import Value
from dtensor.passes.planning.columns import Candidates, candidates_of
from dtensor.passes.planning.flow import Flow, Node
from expanders.core.expander import Strategy
from expanders.core.signature import Signature
from layouts import Layout, Shape


class Anchors(NamedTuple):
    settled: dict[Node, Candidates]  # the nodes of the regions, and the inputs that only they use
    contested: Sequence[Node]  # the other nodes, then a stand-in for each use that a region makes of them


class _Region:
    """A set of a union-find forest."""

    __slots__ = ("layout", "nodes", "parent", "results")

    def __init__(self, layout: Layout) -> None:
        self.layout, self.results = layout, 1
        self.parent: _Region | None = None
        self.nodes: list[Node] = []

    def root(self) -> _Region:
        while self.parent:
            self = self.parent
        return self

    def join(self, other: _Region) -> _Region:
        small, large = (self, other) if len(self.nodes) < len(other.nodes) else (other, self)
        small.parent = large
        large.nodes += small.nodes
        large.results += small.results
        return large


def find_anchors(flow: Flow) -> Anchors:
    regions, shared = _grow_regions(flow)
    inputs = {node.results[0]: node for node in flow.nodes if not (node.op or node.operands) and len(node.results) == 1}
    settled: dict[Node, Candidates] = {}
    stand_ins: dict[tuple[Value, Layout], Node] = {}
    for region in regions:
        if region.parent or region.results == 1:
            continue
        layout, nodes = region.layout, region.nodes
        inside = {x for node in nodes for x in node.results}
        others, arrays, own_inputs = [], 0, []
        for x in {x: None for node in nodes for x in node.operands if x not in inside}:
            if x not in inputs or inputs[x].sig.attrs.get("layout") is not layout:
                others.append(x)
                arrays += x.type.rank > 0
            elif x not in shared:
                own_inputs.append(inputs[x])
        if arrays > 1:
            continue
        for node in nodes + own_inputs:
            settled[node] = node.sig.memo.get((_Region, layout)) or _only(node.sig, layout)
        scalar = Layout.whole(layout.mesh, 0)
        for x in others:
            wanted = layout if x.type.rank else scalar
            if (x, wanted) not in stand_ins:
                # It takes `x` at the top level, as a result does.
                stand_ins[x, wanted] = flow.new_tie([(x, (flow.root.block, 0))], (), flow.root, wanted)
    return Anchors(settled, [*itertools.filterfalse(settled.__contains__, flow.nodes), *stand_ins.values()])


def _grow_regions(flow: Flow) -> tuple[list[_Region], set[Value]]:
    """Grow a region back from each annotated result. Also gives the values that are used outside one region."""
    first_user: dict[Value, _Region] = {}
    later_users: dict[Value, list[_Region]] = {}
    shared: set[Value] = set()
    regions: list[_Region] = []
    for node in reversed(flow.nodes):
        sig, region = node.sig, None
        if sig.expander.is_elementwise:
            made = node.results[0]
            if made in first_user and made not in shared and (sig.memo.get(_Region) or _keeps_size(sig)):
                region = first_user[made].root()
                if made in later_users:
                    region = _united(region, later_users.pop(made))
        elif not node.results and (layout := _layout_of_result(node, flow)):
            regions.append(region := _Region(layout))
        if region is None:
            shared.update(node.operands)
            continue
        region.nodes.append(node)
        for x in node.operands:
            if x.type.rank and first_user.setdefault(x, region) is not region:
                later_users.setdefault(x, []).append(region)
    shared.update(x for x, users in later_users.items() if {first_user[x].root()} != set(map(_Region.root, users)))
    return regions, shared


def _united(region: _Region, others: list[_Region]) -> _Region | None:
    """One region of them all, if they agree on a layout."""
    if any(other.layout is not region.layout for other in others):
        return None
    for other in others:
        if other.root() is not region:
            region = region.join(other.root())
    return region


def _layout_of_result(node: Node, flow: Flow) -> Layout | None:
    """If the node is one result of the graph, and an array with a closed annotation."""
    layout: Layout | None = node.sig.attrs.get("layout")
    is_result = len(node.slots) == 1 and node.slots[0][0] is flow.root.block
    return layout if is_result and layout and layout.dims and not layout.open else None


def _keeps_size(sig: Signature) -> bool:
    """Whether moving after the op would be no cheaper than moving before it."""
    keeps = True
    for tensor in sig.operands:
        keeps &= tensor.nbytes <= sig.results[0].nbytes
    sig.memo[_Region] = keeps
    return keeps


def _only(sig: Signature, layout: Layout) -> Candidates:
    """An elementwise op or a tie, in one layout."""
    only = sig.memo[_Region, layout] = _in_one_layout(tuple([x.rank for x in sig.operands]), len(sig.results), layout)
    return only


@functools.cache
def _in_one_layout(ranks: Shape, results: int, layout: Layout) -> Candidates:
    operands = tuple([layout if rank else Layout.whole(layout.mesh, 0) for rank in ranks])
    return candidates_of((Strategy(operands, (layout,) * results),), ())
