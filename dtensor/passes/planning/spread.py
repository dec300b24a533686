"""Spread: run the forward and backward rules to a fixed point.

Options only ever grow, so the order of visits cannot change the result.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dtensor.ir.ops import Value
from dtensor.passes.planning.flow import Node, options_of
from dtensor.passes.planning.weights import Weight, find_weights, settle_weights
from expanders.core.expander import ManyOptions
from expanders.core.options import Options, join
from layouts import Layout, Mesh

MAX_DETOUR_ROUNDS = 3

Growth = Sequence[tuple[int, Options]]
"""The new options of those operands and results that gain some."""


class Spread(NamedTuple):
    direct: dict[Value, Options]  # the options before any detour; empty if there is none
    detouring: Collection[Node]


def spread(nodes: Sequence[Node], seeds: Mapping[Value, Options], counts_bytes: bool) -> Spread:
    """Sets each value's `options` and each node's `known`.

    A value's `touching` becomes its producer and users, or None if it is fixed or uniform.
    """
    annotated: dict[Value, Layout] = {}
    uniform: set[Value] = set()  # scalars, constants and their views fit any layout, and must not link their users
    for node in nodes:
        fixed = node.sig.attrs.get("layout")
        for x in node.results:
            if fixed and not fixed.open:
                x.options, x.touching, annotated[x] = Options.exactly(fixed), None, fixed
                continue
            x.options = seeds.get(x) or Options.none(node.mesh, x.type.rank)
            if not x.type.rank or (node.is_view and uniform.issuperset(node.operands)):
                x.touching = None
                uniform.add(x)
            else:
                x.touching = [node]
    for node in nodes:
        node.known = ()
        for x in node.operands:
            if x.touching:
                x.touching.append(node)
    # Small weights wait until the other layouts have spread, since those say which of their axes are worth trying.
    weights = find_weights(nodes, annotated) if counts_bytes else {}
    _run(deque(nodes), weights)
    if weights:
        before, weights = weights, settle_weights(weights, nodes)
        _run(deque([node for node in weights if weights[node] != before[node]]), weights)
    # An axis that no annotation uses stays unused: a product's detour would carry it through the whole graph.
    filled = _meshes_in_full_use({x.options for node in nodes for x in node.results})
    detouring = dict.fromkeys(
        [n for n in nodes if n.sig.expander.has_detours and (n.mesh in filled or not n.sig.expander.flops)]
    )
    direct: dict[Value, Options] = {}
    for _ in range(MAX_DETOUR_ROUNDS):
        offers = [(node.values[i], new) for node in detouring for i, new in _detours(node, node.known)]
        proposals = [(x, new) for x, new in offers if x.touching]
        if not proposals:
            break
        direct = direct or {x: x.options for node in nodes for x in node.results}
        for x, proposed in proposals:
            x.options = join(x.options, proposed)
        _run(deque([node for x, _ in proposals for node in x.touching or ()]), weights)
    return Spread(direct, detouring)


def _meshes_in_full_use(options: set[Options]) -> set[Mesh]:
    """The meshes each of whose axes is proposed for some value."""
    used = {(x.mesh, axis.name) for x in options for choices in x.dims for axes in choices for axis in axes}
    return {mesh for mesh, _ in used if all((mesh, axis.name) in used for axis in mesh.axes)}


def _detours(node: Node, known: ManyOptions) -> Growth:
    growth: Growth | None = node.sig.memo.get((Spread, known))
    if growth is None:
        growth = node.sig.memo[Spread, known] = _growth(known, node.sig.expander.detours(node.sig, node.mesh, known))
    return growth


def _run(queue: deque[Node], weights: Mapping[Node, Weight]) -> None:
    while queue:
        node = queue.popleft()
        values, sig = node.values, node.sig
        known = options_of(values)
        if node in weights:
            known = weights[node].heeded(known)
        node.known, growth = known, sig.memo.get(known)
        if growth is None:
            growth = sig.memo[known] = _growth(known, sig.expander.settled_options(sig, node.mesh, known))
        if growth:
            for position, proposed in growth:
                x = values[position]
                if x.touching and (grown := join(x.options, proposed)) is not x.options:
                    x.options = grown
                    for neighbour in x.touching:
                        if neighbour.known and (neighbour is not node or values.count(x) > 1):
                            neighbour.known = ()
                            queue.append(neighbour)
            if node.known:
                known = options_of(values)
                node.known = weights[node].heeded(known) if node in weights else known


@functools.cache
def _growth(known: ManyOptions, settled: ManyOptions) -> Growth:
    return [(i, new) for i, new in enumerate(settled) if new is not known[i]] if settled != known else ()
