"""Finds the mesh axes that a node has no reason to leave idle, so that strategies which do are never weighed.

An axis is *loose* where it has several places, where using it costs something, or where a value comes or is
wanted without it. That spreads to every neighbour that can hold the axis, and stops only at ops that must be
divided anyway. Everywhere else the axis is *firm*: it stays on its one dimension. Sets of axes are bit masks.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from dtensor.ir.ops import Value
from dtensor.passes.planning.flow import Node
from expanders.core.expander import ManyOptions
from expanders.core.options import Options
from expanders.core.signature import Signature
from layouts import TensorType, group_size
from layouts.mesh import bits_of


def firm_axes(nodes: Sequence[Node]) -> dict[Node, int]:
    firm: dict[Node, int] = {}
    loosened: list[tuple[Node, int]] = []
    axes_of = functools.cache(_axes_of)
    cheap: set[Value] = set()  # broadcasts, constants and what is made of them alone cost little in any layout
    fixed: dict[Value, list[Node]] = {}  # and their users, who can share a gathered copy
    takes_no_fixed = fixed.keys().isdisjoint
    for node in nodes:
        sig, operands = node.sig, node.operands
        if takes_fixed := not takes_no_fixed(operands):
            for x in filter(fixed.__contains__, operands):
                fixed[x].append(node)
        offered, steady = axes_of(sig, node.known, takes_fixed)
        if not offered:
            cheap.update(node.results)
            continue
        if node.is_view:
            if cheap.issuperset(operands) or sig.results[0].size > sig.operands[0].size:
                cheap.add(node.results[0])
        elif node.results and not node.results[0].touching and sig.results[0].rank:
            fixed.update({x: [] for x in node.results})
        elif node.scope.parent:
            steady = 0  # in a loop, one gather beforehand can beat the smallest reduction
        elif cheap.issuperset(operands):
            cheap.update(node.results)
            for x in node.results:  # nor need an axis be reduced over, if all the operands can do without it
                steady &= x.options.bits
        if steady and not sig.expander.flops:
            firm[node] = steady
        if offered != steady:
            loosened.append((node, offered & ~steady))
    _loosen(firm, loosened, fixed)
    return firm


def _loosen(firm: dict[Node, int], loosened: list[tuple[Node, int]], fixed: Mapping[Value, list[Node]]) -> None:
    passed: dict[Value, int] = {}
    while loosened:
        node, axes = loosened.pop()
        for i, x in enumerate(node.values):
            if axes & x.options.bits:
                neighbours = x.touching or (fixed.get(x) if i < len(node.operands) else None)
                if neighbours and (new := axes & x.options.bits & ~(done := passed.get(x, 0))):
                    passed[x] = done | new
                    for neighbour in neighbours:
                        if lost := firm.get(neighbour, 0) & new:
                            firm[neighbour] ^= lost
                            loosened.append((neighbour, lost))


def _axes_of(sig: Signature, known: ManyOptions, takes_fixed: bool) -> tuple[int, int]:
    """The axes on offer, and those that neither the op, nor a size, nor a fixed operand has a quarrel with."""
    offered = 0
    for x in known:
        offered |= x.bits
    steady = offered and sig.expander.steady_axes(sig, known)
    if steady:
        for i, tensor in enumerate(sig.operands + sig.results):
            if known[i].bits:
                steady &= ~_uneven(known[i], tensor)
    if steady and takes_fixed:
        for has, could in zip(known, sig.expander.settled_options(sig, known[0].mesh, known), strict=True):
            steady &= has.bits | ~could.bits
    return offered, steady


@functools.cache
def _uneven(options: Options, tensor: TensorType) -> int:
    bits = 0
    for dim, choices in enumerate(options.dims):
        for axes in choices:
            if tensor.shape[dim] % group_size(axes):
                bits |= bits_of(axes)
    return bits
