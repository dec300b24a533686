"""Groups ops into one cluster for each mesh, and puts send and receive on the values that cross."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from dtensor.ir.aliases import is_handle
from dtensor.ir.devices import device_mesh
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Cluster, Op, Value, new_op
from dtensor.passes.planning.flow import Flow, Node, Scope
from dtensor.passes.rewriting.dead_code import remove_dead_code
from expanders.core.signature import Signature, signature
from layouts import DTensorError, Mesh


def form_clusters(graph: Graph, flow: Flow, named: Sequence[Mesh]) -> Flow:
    """Edit a simplified graph that was just made, given its flow and the meshes that it names. Returns the new flow."""
    placed = _place(flow, named)
    crossings = _Crossings(graph, flow, placed)
    crossings.insert()
    remove_dead_code(graph.body)
    for op in graph.body.walk():
        if op.kind == "parallel_execute":
            _require_disjoint(op)
    return Flow(graph, next(iter(placed.values()), flow.mesh), crossings.meshes)


def _pinned(node: Node, named: Sequence[Mesh]) -> Mesh | None:
    if layout := node.sig.attrs.get("layout"):
        mesh: Mesh = layout.mesh
        return mesh
    if node.op and (cluster := node.op.cluster):
        try:
            return cluster.mesh or device_mesh(cluster.device, named)
        except DTensorError as error:
            raise error.at(node.op.place) from None
    return None


def _place(flow: Flow, named: Sequence[Mesh]) -> dict[Node, Mesh]:
    """An op with no place of its own goes where its operands are, or else where its first user is."""
    producers = {x: node for node in flow.nodes for x in node.results}
    users: dict[Value, list[Node]] = {}
    for node in flow.nodes:
        for x in node.operands:
            users.setdefault(x, []).append(node)
    placed = {node: mesh for node in flow.nodes if (mesh := _pinned(node, named))}
    resident: set[Value] = set()  # inputs, variables and their views, which stay put if anything else can move
    uniform: set[Value] = set()  # constants and their views, which are made wherever they are used
    for node in flow.nodes:
        if node.is_view and uniform.issuperset(node.operands):
            uniform.update(node.results)
        elif (node.op is None and not node.operands) or any(map(is_handle, node.results)):
            resident.update(node.results)

    def from_operands(node: Node) -> Mesh | None:
        known = [x for x in node.operands if producers[x] in placed and x not in uniform]
        if node.op:
            known.sort(key=lambda x: (not x.rank, _unviewed(x, producers) not in resident, -x.type.nbytes))
        return placed[producers[known[0]]] if known else None

    def from_users(node: Node) -> Mesh | None:
        return next((placed[user] for x in node.results for user in users.get(x, ()) if user in placed), None)

    def from_block(node: Node) -> Mesh | None:
        """For what nothing else places, such as a loop's counter."""
        return None if node.is_view or node.scope is flow.root else blocks.get(node.scope)

    while True:
        count, rest = len(placed), [node for node in flow.nodes if node not in placed]
        blocks = {node.scope: mesh for node, mesh in reversed(placed.items())}
        for order, choose in ((rest, from_operands), (rest[::-1], from_users), (rest, from_block)):
            for node in order:
                if mesh := choose(node):
                    placed[node] = mesh
            if len(placed) > count:
                break
        else:
            return dict.fromkeys(rest, next(iter(placed.values()), flow.mesh)) | placed


def _unviewed(x: Value, producers: dict[Value, Node]) -> Value:
    while producers[x].is_view and producers[x].operands:
        x = producers[x].operands[0]
    return x


class _Crossings:
    def __init__(self, graph: Graph, flow: Flow, placed: dict[Node, Mesh]) -> None:
        self.graph, self.flow, self.placed = graph, flow, placed
        self.meshes = {x: mesh for node, mesh in placed.items() for x in node.results}
        self.views = {node.results[0]: node for node in flow.nodes if node.is_view}
        self.branches = {region for op in graph.body.walk() if op.kind == "case" for region in op.regions}
        self.clusters: dict[Mesh, Cluster] = {}
        self.copies: dict[tuple[Value, Mesh, Scope], Value] = {}
        self.added: dict[Op | Block, list[Op]] = {}  # after an op, or at the start of a block

    def insert(self) -> None:
        flow = self.flow
        for node in flow.nodes:
            mesh = self.placed[node]
            slots = [(node.op, i) for i in range(len(node.operands))] if node.op else node.slots
            if node.sig.kind != "receive":
                for x, (user, i) in zip(node.operands, slots, strict=True):
                    self.replace(user, i, self.fetch(x, mesh, node.scope if node.op else flow.scopes[user], user))
            self.enlist(node.op, mesh)
        for resource in flow.resources:
            for member in resource.members:
                is_flag = member.sig.kind == "var_is_initialized"
                self.enlist(member.op, self.meshes[member.results[0]] if is_flag else self.placed[resource.tie])
        for block in [block for block in flow.scopes if isinstance(block, Block)]:
            after = (step for op in block.ops for step in (op, *self.added.get(op, ())))
            block.ops = [*self.added.get(block, ()), *after]

    def cluster(self, mesh: Mesh) -> Cluster:
        return self.clusters.get(mesh) or self.clusters.setdefault(mesh, Cluster(mesh))

    def enlist(self, op: Op | None, mesh: Mesh) -> None:
        if op:
            if op.cluster and op.cluster.mesh is mesh:
                self.cluster(mesh).attributes.update(op.cluster.attributes)
            op.cluster = self.cluster(mesh)

    def replace(self, user: Op | Block, i: int, x: Value) -> None:
        if isinstance(user, Op):
            user.operands = [*user.operands[:i], x, *user.operands[i + 1 :]]
        else:
            user.results = [*user.results[:i], x, *user.results[i + 1 :]]

    def fetch(self, x: Value, mesh: Mesh, scope: Scope, user: Op | Block) -> Value:
        """`x` on `mesh`. It crosses as soon as it is made, unless only a branch needs it. A view is made again."""
        if self.meshes[x] is mesh:
            return x
        home = self.flow.homes.get(x, self.flow.root)
        while scope is not home and scope.block not in self.branches and scope.parent:
            scope = scope.parent
        if (x, mesh, scope) not in self.copies:
            anchor = x.op if x.op and scope is home else scope.block
            site = user if isinstance(user, Op) else x.op
            if view := self.views.get(x):
                operands = [self.fetch(source, mesh, scope, user) for source in view.operands]
                copy = self.add(view.sig, operands, mesh, anchor, x.op)
            else:
                sent = self.add(signature("send", (x.type,), {"to": mesh}), [x], self.meshes[x], anchor, site)
                copy = self.add(signature("receive", (x.type,), {"sender": self.meshes[x]}), [sent], mesh, anchor, site)
            self.copies[x, mesh, scope] = copy
        return self.copies[x, mesh, scope]

    def add(self, sig: Signature, operands: list[Value], mesh: Mesh, anchor: Op | Block, site: Op | None) -> Value:
        op = new_op(sig, operands, self.graph.next_id, site.location if site else None, self.cluster(mesh))
        self.graph.next_id += 1
        self.added.setdefault(anchor, []).append(op)
        self.meshes[op.results[0]] = mesh
        return op.results[0]


def _working_meshes(region: Block) -> Iterator[Mesh]:
    """Where a region computes. It may reach other meshes for their variables, and by sends."""
    for op in region.walk():
        is_work = not (op.regions or op.kind in ("send", "receive") or op.sig.expander.is_view(op.sig))
        if is_work and op.cluster and op.cluster.mesh and not any(map(is_handle, (*op.operands, *op.results))):
            yield op.cluster.mesh


def _require_disjoint(parallel: Op) -> None:
    devices = [{device for mesh in set(_working_meshes(r)) for device in mesh.devices} for r in parallel.regions]
    for (i, first), (j, second) in itertools.combinations(enumerate(devices), 2):
        if shared := sorted(first & second):
            raise DTensorError(
                f"regions {i} and {j} of parallel_execute both run on the devices {shared[:8]}",
                "Put each region on devices of its own, with on=[mesh, mesh].",
                parallel.place,
            )
