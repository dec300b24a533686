"""Makes one program, over the union of the devices, of the clusters on several meshes.

Each stretch of a cluster's own work goes in a branch that only its devices take; the others get zeros. All devices
follow a loop or branch that sends anything, so its predicate is shared. Each input and result gains a leading
dimension with one shard for each device. An op in no cluster runs on every device.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from dtensor.backends.lowering.copier import Copier, Port, ports_of
from dtensor.backends.lowering.members import UnionEmitter, on_union, stacked_layout, union_of
from dtensor.ir.ops import Block, Op, Value, new_value
from dtensor.program import Program
from expanders.core.fabric import DeviceOp
from expanders.core.template import Local, Template
from layouts import Mesh


def lower_meshes(program: Program) -> Program:
    return _MeshLowering(program).run()


class _MeshLowering(Copier):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.union = union_of(program.plan.clusters)
        self.template_of = functools.cache(lambda sig: on_union(sig, self.union))
        blocks = [program.body, *(region for op in program.body.walk() for region in op.regions)]
        self.uses = Counter([x for b in blocks for x in (*b.results, *(x for op in b.ops for x in op.operands))])
        self.is_guarded = False

    def run(self) -> Program:
        source = self.program.body
        inputs, outputs = ([self.stacked(port) for port in side] for side in ports_of(self.program))
        self.body.args = [new_value(port.shard, None, port.name) for port in inputs]
        shards = [self.reshape(new, old.shape) for new, old in zip(self.body.args, source.args, strict=True)]
        results = zip(self.inline(source, shards), outputs, strict=True)
        self.body.results = [self.reshape(x, port.shard.shape) for x, port in results]
        lowered = self.lowered(self.union, inputs, outputs)
        lowered.mesh, lowered.is_divided = self.union, False
        return lowered

    def stacked(self, port: Port) -> Port:
        if port.layout.mesh is self.union:
            return port
        layout = stacked_layout(self.union, port.whole.rank)
        return Port(port.shard.with_shape((self.union.size, *port.shard.shape)), layout, port.name)

    def own_mesh(self, op: Op) -> Mesh | None:
        """The mesh whose devices can run `op` alone, with no messages; None if there is none."""
        if not op.regions:
            sends = op.kind == "send" or op.sig.expander.wire_bytes(op.sig)
            return op.cluster.mesh if op.cluster and not sends else None
        assert isinstance(op.origin, Op)
        if op.kind not in ("while", "case") or len(op.results) != len(op.origin.results):
            return None
        meshes = {self.own_mesh(inner) for region in op.regions for inner in region.ops if inner.kind != "constant"}
        meshes |= {self.deciders(op), *(self.program.plan.made[x].mesh for x in op.origin.results)}
        return meshes.pop() if len(meshes) == 1 else None

    def deciders(self, op: Op) -> Mesh:
        """The mesh that has the predicate of a loop or a branch."""
        assert isinstance(op.origin, Op)
        return self.program.plan.wanted[op.origin.regions[0] if op.kind == "while" else op.origin, 0].mesh

    def copy_ops(self, ops: Sequence[Op]) -> None:
        if self.is_guarded:
            return super().copy_ops(ops)
        constants = [op for op in ops if op.kind == "constant"]
        super().copy_ops(constants)
        for mesh, stretch in itertools.groupby((op for op in ops if op.kind != "constant"), self.own_mesh):
            if mesh is None or mesh.size == self.union.size:
                super().copy_ops(list(stretch))
            else:
                self.guard(list(stretch), mesh)

    def guard(self, ops: list[Op], mesh: Mesh) -> None:
        stretch = Block()
        stretch.ops = ops
        inner = Counter(
            [x for op in stretch.walk() for x in (*op.operands, *(y for r in op.regions for y in r.results))]
        )
        needed = [x for op in ops for x in op.results if self.uses[x] > inner[x]]
        outer, self.current = self.current, ops[0]

        def work() -> list[Value]:
            self.is_guarded = True
            self.copy_ops(ops)
            self.is_guarded = False
            return [self.values[x] for x in needed]

        def idle() -> list[Value]:
            return [self.full(x.shape, 0, x.dtype) for x in needed]

        is_member = self.emitted(lambda emit: emit.by_device(dict.fromkeys(mesh.devices, 1), np.int32))
        regions = self.region((), idle), self.region((), work)
        results = self.region_op("case", [is_member], regions, [x.type for x in needed], by_device=True)
        self.values.update(zip(needed, results, strict=True))
        self.current = outer

    def lower(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.regions:
            return self.lower_control(op, operands)
        if op.kind in ("relayout", "receive"):
            return operands
        if op.kind == "send" or isinstance(op.sig.expander, DeviceOp):
            return self.stamp(self.template_of(op.sig), operands)
        return self.add(op.sig, operands)

    def lower_control(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        is_loop, deciders = op.kind == "while", self.deciders(op)

        def shared(predicate: Value) -> Value:
            return predicate if self.is_guarded else self.emitted(lambda emit, x: emit.share(x, deciders), predicate)

        def copy(region: Block, *args: Value) -> list[Value]:
            results = self.inline(region, args)
            return [shared(results[0])] if is_loop and region is op.regions[0] else results

        types = [x.type for x in operands] if is_loop else []
        operands = operands if is_loop else [shared(operands[0])]
        regions = [self.region(types, functools.partial(copy, region)) for region in op.regions]
        return self.region_op(op.kind, operands, regions, [x.type for x in regions[-1].results], **op.attrs)

    def emitted(self, build: Callable[..., Local], *operands: Value) -> Value:
        emit = UnionEmitter([x.type for x in operands], self.union)
        return self.stamp(emit.finish([build(emit, *emit.operands)]), operands)[0]

    def stamp(self, template: Template, operands: Sequence[Value]) -> list[Value]:
        values = list(operands)
        for sig, indices in template.steps:
            values += self.add(sig, [values[i] for i in indices])
        return [values[i] for i in template.results]
