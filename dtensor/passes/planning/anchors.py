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

from dtensor.ir.ops import Value, operands_of, results_of, sig_of
from dtensor.passes.planning.columns import Candidates, candidates_of
from dtensor.passes.planning.flow import Flow, Node, tie_signature
from expanders.core.expander import Strategy
from expanders.core.signature import Signature
from layouts import Layout

_joined = itertools.chain.from_iterable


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
        inside = set(_joined(map(results_of, nodes)))
        outside = dict.fromkeys(itertools.filterfalse(inside.__contains__, _joined(map(operands_of, nodes))))
        given = [x for x in outside if x in inputs and inputs[x].sig.attrs.get("layout") is layout]
        if len([x for x in outside if x.type.rank]) > len(given) + 1:
            continue
        nodes += [inputs[x] for x in given if x not in shared]
        settled.update(zip(nodes, map(_only, map(sig_of, nodes), itertools.repeat(layout)), strict=True))
        for x in outside:
            wanted = layout if x.type.rank else Layout.whole(layout.mesh, 0)
            if x not in given and (x, wanted) not in stand_ins:
                sig = tie_signature((x.type,), (), wanted, False)
                stand_ins[x, wanted] = Node(sig, [x], (), layout.mesh, flow.root, None, nodes[0].slots)
    return Anchors(settled, [*itertools.filterfalse(settled.__contains__, flow.nodes), *stand_ins.values()])


def _grow_regions(flow: Flow) -> tuple[list[_Region], set[Value]]:
    """Grow a region back from each annotated result. Also gives the values that are used outside one region."""
    using: dict[Value, _Region] = {}
    shared: set[Value] = set()
    regions: list[_Region] = []
    for node in reversed(flow.nodes):
        sig, region = node.sig, None
        if sig.expander.is_elementwise:
            made = node.results[0]
            if made in using and made not in shared and _keeps_size(sig):
                region = using[made]
                while region.parent:
                    region = region.parent
        elif not node.results and (layout := _layout_of_result(node, flow)):
            regions.append(region := _Region(layout))
        if region is None:
            shared.update(node.operands)
            continue
        region.nodes.append(node)
        for x in node.operands:
            if x.type.rank and (other := using.setdefault(x, region)) is not region:
                while other.parent:
                    other = other.parent
                if other.layout is not region.layout:
                    shared.add(x)
                elif other is not region:
                    region = region.join(other)
    return regions, shared


def _layout_of_result(node: Node, flow: Flow) -> Layout | None:
    """If the node is one result of the graph, and an array with a closed annotation."""
    layout: Layout | None = node.sig.attrs.get("layout")
    is_result = len(node.slots) == 1 and node.slots[0][0] is flow.root.block
    return layout if is_result and layout and layout.dims and not layout.open else None


@functools.cache
def _keeps_size(sig: Signature) -> bool:
    """Whether moving after the op would be no cheaper than moving before it."""
    return max([t.nbytes for t in sig.operands]) <= sig.results[0].nbytes


@functools.cache
def _only(sig: Signature, layout: Layout) -> Candidates:
    """An elementwise op or a tie, in one layout."""
    operands = tuple([layout if x.rank else Layout.whole(layout.mesh, 0) for x in sig.operands])
    return candidates_of((Strategy(operands, (layout,) * len(sig.results)),), ())
