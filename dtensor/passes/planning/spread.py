"""Spread: run the forward and backward rules to a fixed point.

Options only ever grow, so the order of visits cannot change the result.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dtensor.ir.ops import Value
from dtensor.passes.planning.flow import Node
from dtensor.passes.planning.weights import Weight, find_weights, settle_weights
from dtensor.passes.speed import picked
from expanders.core.expander import ManyOptions
from expanders.core.options import Options, join
from layouts import Layout, Mesh

MAX_DETOUR_ROUNDS = 3

Growth = Sequence[tuple[int, Options]]
"""The new options of those operands and results that gain some."""


class Spread(NamedTuple):
    options: dict[Value, Options]
    direct: dict[Value, Options]  # without detours; the same dict if there are none
    detouring: Collection[Node]
    known: dict[Node, ManyOptions]  # the options of each node's operands and results
    touching: dict[Value, list[Node]]  # the producer and users of each value that is neither fixed nor uniform


def spread(nodes: Sequence[Node], seeds: Mapping[Value, Options], counts_bytes: bool) -> Spread:
    options: dict[Value, Options] = {}
    touching: dict[Value, list[Node]] = {}
    annotated: dict[Value, Layout] = {}
    uniform: set[Value] = set()  # scalars, constants and their views fit any layout, and must not link their users
    for node in nodes:
        fixed = node.sig.attrs.get("layout")
        for x in node.results:
            if fixed and not fixed.open:
                options[x], annotated[x] = Options.exactly(fixed), fixed
                continue
            options[x] = seeds.get(x) or Options.none(node.mesh, x.type.rank)
            if not x.type.rank or (node.is_view and uniform.issuperset(node.operands)):
                uniform.add(x)
            else:
                touching[x] = [node]
    for node in nodes:
        node.queued = True
        for x in node.operands:
            if x in touching:
                touching[x].append(node)
    queue, known = deque(nodes), dict[Node, ManyOptions]()
    # Small weights wait until the other layouts have spread, since those say which of their axes are worth trying.
    weights = find_weights(nodes, annotated) if counts_bytes else {}
    _run(queue, options, touching, known, weights)
    if weights:
        before, weights = weights, settle_weights(weights, known, options)
        _run(deque([node for node in weights if weights[node] != before[node]]), options, touching, known, weights)
    # An axis that no annotation uses stays unused: a product's detour would carry it through the whole graph.
    direct, filled = options, _meshes_in_full_use(set(options.values()))
    detouring = dict.fromkeys(
        [n for n in nodes if n.sig.expander.has_detours and (n.mesh in filled or not n.sig.expander.flops)]
    )
    for _ in range(MAX_DETOUR_ROUNDS):
        offers = [(node.values[i], new) for node in detouring for i, new in _detours(node, known[node])]
        proposals = [(x, new) for x, new in offers if x in touching]
        if not proposals:
            break
        options = dict(options)
        for x, proposed in proposals:
            options[x] = join(options[x], proposed)
            queue += touching[x]
        _run(queue, options, touching, known, weights)
    return Spread(options, direct, detouring, known, touching)


def _meshes_in_full_use(options: set[Options]) -> set[Mesh]:
    """The meshes each of whose axes is proposed for some value."""
    used = {(x.mesh, axis.name) for x in options for choices in x.dims for axes in choices for axis in axes}
    return {mesh for mesh, _ in used if all((mesh, axis.name) in used for axis in mesh.axes)}


def _detours(node: Node, known: ManyOptions) -> Growth:
    growth: Growth | None = node.sig.memo.get((Spread, known))
    if growth is None:
        growth = node.sig.memo[Spread, known] = _growth(known, node.sig.expander.detours(node.sig, node.mesh, known))
    return growth


def _run(
    queue: deque[Node],
    options: dict[Value, Options],
    touching: Mapping[Value, list[Node]],
    known_at: dict[Node, ManyOptions],
    weights: Mapping[Node, Weight],
) -> None:
    while queue:
        node = queue.popleft()
        node.queued = False
        values, sig = node.values, node.sig
        known = picked(options, values)
        if node in weights:
            known = weights[node].heeded(known)
        growth = sig.memo.get(known)
        if growth is None:
            growth = sig.memo[known] = _growth(known, sig.expander.settled_options(sig, node.mesh, known))
        if growth:
            for position, proposed in growth:
                x = values[position]
                if x in touching and (grown := join(options[x], proposed)) is not options[x]:
                    options[x] = grown
                    for neighbour in touching[x]:
                        if not neighbour.queued and (neighbour is not node or values.count(x) > 1):
                            neighbour.queued = True
                            queue.append(neighbour)
            known = picked(options, values)
            if node in weights:
                known = weights[node].heeded(known)
        known_at[node] = known


@functools.cache
def _growth(known: ManyOptions, settled: ManyOptions) -> Growth:
    return [(i, new) for i, new in enumerate(settled) if new is not known[i]] if settled != known else ()
