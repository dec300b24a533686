"""The planner's flat view of a graph: nodes that take and give values, across all regions.

An ordinary op is one node. An input, a result, a loop carry or a branch result is a *tie*: a node whose
values all share one layout.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence

from dtensor.ir.aliases import is_handle
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Cluster, Op, Value, sig_of
from dtensor.passes.planning.variables import tie_variables
from expanders.control import RegionOp, needs_regions
from expanders.core.emitter import types_of
from expanders.core.expander import ManyOptions
from expanders.core.same_layout import SameLayout
from expanders.core.signature import Signature, Types, signature
from layouts import DTensorError, Layout, Mesh

TIE = SameLayout("tie", needs_regions)
UNKNOWN_TRIPS = 8  # what a loop with no known count weighs
MAX_VIEW_DEPTH = 8
FEW_BLOCKS = 8

_options = operator.attrgetter("options")

Slot = tuple[Op | Block, int]
"""Where a value is used: an op's operand, or a block's result."""

Takes = Sequence[tuple[Value, Slot]]


class Scope:
    """A block, and how often it runs."""

    __slots__ = ("block", "is_loop", "parent", "weight")

    def __init__(self, block: Block, parent: Scope | None = None, is_loop: bool = False, weight: float = 1) -> None:
        self.block, self.parent, self.is_loop, self.weight = block, parent, is_loop, weight

    def hoisted_to(self, home: Scope) -> Scope:
        """Where to move a value made in `home`: out of loops, but not out of a branch that may never run."""
        scope = self
        while scope is not home and scope.is_loop and scope.parent:
            scope = scope.parent
        return scope


def only_slices(sig: Signature, trips: float) -> bool:
    """Whether a loop of so many trips must not gather the whole of the op's first operand.

    It may if it reads the whole twice over, or in a few thick blocks, each of which is about as large.
    A stack of matrices that is read one at a time, as layers' weights are, is never gathered.
    """
    if not sig.expander.slices_operand:
        return False
    whole = sig.operands[0]
    part = min([t for t in sig.operands + sig.results if t.rank], key=lambda t: t.size, default=whole)
    is_thick = all(count > 1 or n == 1 for count, n in zip(part.shape, whole.shape, strict=True))
    if not is_thick and sum([n > 1 for n in part.shape]) > 1:
        return True
    return trips * part.size < 2 * whole.size and not (is_thick and part.size * FEW_BLOCKS >= whole.size)


def _tie_signature(operands: Types, results: Types, layout: Layout | None, may_be_partial: bool) -> Signature:
    return signature(TIE, operands, {"layout": layout, "may_be_partial": may_be_partial}, results)


class Node:
    """`op` is None for a tie, whose `slots` then say where each operand is used."""

    __slots__ = ("is_view", "known", "mesh", "op", "operands", "results", "scope", "sig", "slots", "values")

    sig: Signature
    operands: Sequence[Value]
    results: Sequence[Value]
    values: Sequence[Value]  # the operands, then the results
    mesh: Mesh
    scope: Scope
    op: Op | None
    slots: Sequence[Slot]
    is_view: bool
    known: ManyOptions  # the options of `values`, which Spread sets; empty while the node waits in its queue


def _node(
    sig: Signature, operands: Sequence[Value], results: Sequence[Value], mesh: Mesh, scope: Scope, op: Op | None
) -> Node:
    node = Node()
    node.sig, node.operands, node.results = sig, operands, results
    node.mesh, node.scope, node.op = mesh, scope, op
    node.values, node.slots = (*operands, *results), ()
    node.is_view = False
    return node


def options_of(values: Sequence[Value]) -> ManyOptions:
    """Spelled out for two or three, which is twice as quick and nearly always enough."""
    if len(values) == 3:
        return values[0].options, values[1].options, values[2].options
    return (values[0].options, values[1].options) if len(values) == 2 else tuple(map(_options, values))


class Flow:
    """Values lie on `mesh`, but for those in `meshes`."""

    def __init__(self, graph: Graph, mesh: Mesh, meshes: Mapping[Value, Mesh] | None = None) -> None:
        self.mesh, self.meshes = mesh, meshes or {}
        self.clusters: dict[Cluster, None] = {}  # that ops name, in order
        self.has_parallel_regions = False
        self._has_effects = False
        self.nodes: list[Node] = []
        self.root = Scope(graph.body)
        self.scopes: dict[Op | Block, Scope] = {graph.body: self.root}  # of blocks, and of the ops with regions
        self.homes: dict[Value, Scope] = {}  # of the values that are made inside regions
        self._tie_signature = functools.cache(_tie_signature)
        self._view_depths: dict[Value, int] = {}
        for x in graph.inputs:
            self.tie([], [x], self.root, graph.annotations.get(x.name))
        self._add_block(self.root)
        outputs = {
            name: self.tie([(x, (graph.body, i))], [], self.root, graph.annotations.get(name))
            for i, (name, x) in enumerate(graph.outputs)
        }
        if graph.same_layout:
            self._merge_groups(graph, outputs)
        may_have_variables = self._has_effects or any(map(is_handle, graph.inputs))
        self.resources = tie_variables(graph, self) if may_have_variables else []

    def _add_block(self, scope: Scope) -> None:
        depths, append = self._view_depths, self.nodes.append
        if scope is not self.root:
            self.homes.update(dict.fromkeys([x for op in scope.block.ops for x in op.results], scope))
        others = [sig for sig in set(map(sig_of, scope.block.ops)) if not sig.expander.is_elementwise]
        views = {sig for sig in others if sig.expander.is_view(sig)}
        self._has_effects |= any(sig.expander.has_effects for sig in others)
        for op in scope.block.ops:
            mesh = self._enter(op.cluster) if op.cluster else self.mesh
            if op.regions:
                self._add_region_op(op, scope)
                continue
            append(node := _node(op.sig, op.operands, op.results, mesh, scope, op))
            if op.sig in views:
                depth = depths.get(op.operands[0], 0) + 1 if op.operands else 0
                if depth <= MAX_VIEW_DEPTH:
                    node.is_view, depths[op.results[0]] = True, depth

    def _enter(self, cluster: Cluster) -> Mesh:
        self.clusters[cluster] = None
        return cluster.mesh or self.mesh

    def _add_region_op(self, op: Op, scope: Scope) -> None:
        expander = op.sig.expander
        if not isinstance(expander, RegionOp):
            raise DTensorError(f"the op {op.kind!r} has regions and no rule", "Rewrite it with known ops.", op.place)
        trips = op.attrs.get("trip_count", UNKNOWN_TRIPS) if expander.is_loop else 1
        self.has_parallel_regions |= op.kind == "parallel_execute"
        self.scopes[op] = scope
        takes: dict[tuple[int | None, int], tuple[Value, Slot]] = {
            (None, i): (x, (op, i)) for i, x in enumerate(op.operands)
        }
        gives: dict[int | None, Sequence[Value]] = {None: op.results}
        for r, region in enumerate(op.regions):
            inner = self.scopes[region] = Scope(region, scope, expander.is_loop, scope.weight * max(trips, 1))
            self.homes.update(dict.fromkeys(region.args, inner))
            self._add_block(inner)
            takes |= {(r, i): (x, (region, i)) for i, x in enumerate(region.results)}
            gives[r] = region.args
        for tie in expander.ties(op.sig, len(op.regions)):
            given = [gives[r][i] for r, i in tie.gives]
            self.tie([takes.pop(port) for port in tie.takes], given, scope, may_be_partial=True)
        for taken in takes.values():
            self.tie([taken], [], scope)

    def tie(
        self,
        takes: Takes,
        gives: Sequence[Value],
        scope: Scope,
        layout: Layout | None = None,
        may_be_partial: bool = False,
    ) -> Node:
        self.nodes.append(node := self.new_tie(takes, gives, scope, layout, may_be_partial))
        return node

    def new_tie(
        self, takes: Takes, gives: Sequence[Value], scope: Scope, layout: Layout | None, may_be_partial: bool = False
    ) -> Node:
        """A tie that is not among the `nodes`."""
        operands, slots = zip(*takes) if takes else ((), ())  # noqa: B905 (pairs)
        sig = self._tie_signature(types_of(operands), types_of(gives), layout, may_be_partial)
        mesh = layout.mesh if layout else self.meshes.get((gives or operands)[0], self.mesh)
        node = _node(sig, operands, gives, mesh, scope, None)
        node.slots = slots
        return node

    def _merge_groups(self, graph: Graph, outputs: Mapping[str, Node]) -> None:
        """Make one tie of the inputs, results and relayout ops in each of the graph's `same_layout` groups."""
        giving = {x: node for node in self.nodes if isinstance(node.sig.expander, SameLayout) for x in node.results}
        ties = {name: giving[x] for name, x in graph.names.items() if x in giving} | dict(outputs)
        merged: dict[Node, Node] = {}
        for names in graph.same_layout:
            members = [ties[name] for name in names if name in ties]
            while any(node in merged for node in members):
                members = [merged.get(node, node) for node in members]
            if len(members := list(dict.fromkeys(members))) > 1:
                merged |= dict.fromkeys(members, self._merge_ties(members))
        self.nodes = [node for node in self.nodes if node not in merged]

    def _merge_ties(self, members: list[Node]) -> Node:
        layouts = [layout for node in members if (layout := node.sig.attrs["layout"])]
        fixed = min(layouts, key=lambda layout: (len(layout.open), -layout.shards), default=None)
        if len({layout for layout in layouts if not layout.open}) > 1:
            raise DTensorError(f"one group of values has the layouts {', '.join(map(str, layouts))}", "Keep one.")
        takes: list[tuple[Value, Slot]] = []
        for node in members:
            if node.op:
                self.scopes[node.op] = node.scope
            takes += zip(node.operands, [(node.op, 0)] if node.op else node.slots, strict=True)
        return self.tie(takes, [x for node in members for x in node.results], self.root, fixed)
