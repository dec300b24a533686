"""Finds the mesh axes that a node has no reason to leave idle, so that strategies which do are never weighed.

An axis is *loose* where it has several places, where using it costs something, or where a value comes or is
wanted without it. That spreads to every neighbour that can hold the axis, and stops only at ops that must be
divided anyway. Everywhere else the axis is *firm*: it stays on its one dimension. Sets of axes are bit masks.
"""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.ops import Value
from dtensor.passes.planning.flow import Node
from dtensor.passes.planning.spread import Spread
from expanders.core.expander import ManyOptions


def firm_axes(nodes: Sequence[Node], spread: Spread) -> dict[Node, int]:
    options, touching, known_at = spread.options, spread.touching, spread.known
    firm: dict[Node, int] = {}
    loosened: list[tuple[Node, int]] = []
    memo: dict[object, tuple[int, int]] = {}
    cheap: set[Value] = set()  # broadcasts, constants and their views, which cost little in any layout
    fixed: set[Value] = set()
    for node in nodes:
        sig, operands = node.sig, node.operands
        key = (sig, known_at[node], not fixed.isdisjoint(operands))
        offered, steady = memo.get(key) or memo.setdefault(key, _axes_of(node, *key[1:]))
        if not offered:
            cheap.update(node.results)
            continue
        if node.is_view:
            if cheap.issuperset(operands) or sig.results[0].size > sig.operands[0].size:
                cheap.add(node.results[0])
        elif node.results and node.results[0] not in touching and sig.results[0].rank:
            fixed.update(node.results)
        elif node.scope.parent or cheap.issuperset(operands):
            steady = 0  # in a loop, one gather beforehand can beat the smallest reduction
        if steady and not sig.expander.flops:
            firm[node] = steady
        if offered != steady:
            loosened.append((node, offered & ~steady))
    unloosened = {x: options[x].bits for x in touching}
    while loosened:
        node, axes = loosened.pop()
        for x in (*node.operands, *node.results):
            if new := axes & unloosened.get(x, 0):
                unloosened[x] ^= new
                for neighbour in touching[x]:
                    if lost := firm.get(neighbour, 0) & new:
                        firm[neighbour] ^= lost
                        loosened.append((neighbour, lost))
    return firm


def _axes_of(node: Node, known: ManyOptions, takes_fixed: bool) -> tuple[int, int]:
    """The axes on offer, and those that neither the op nor a fixed operand has a quarrel with."""
    sig, offered = node.sig, 0
    for x in known:
        offered |= x.bits
    steady = offered and sig.expander.steady_axes(sig, known)
    if steady and takes_fixed:
        for has, could in zip(known, sig.expander.settled_options(sig, node.mesh, known), strict=True):
            steady &= has.bits | ~could.bits
    return offered, steady
