"""simplify: inline calls, fold constants, raise idioms, and remove duplicates and dead code, in one rebuild."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dtensor.ir.builder import Builder
from dtensor.ir.devices import nested
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Cluster, Op, Value, new_op, new_value
from dtensor.ir.verifier import compatible
from dtensor.limits import MAX_OPS
from dtensor.passes.rewriting import ranges, windows
from dtensor.passes.rewriting.dead_code import remove_dead_code
from dtensor.passes.rewriting.folding import FOLDER, NEVER_FOLDED
from dtensor.passes.rewriting.idioms import IDIOMS
from dtensor.passes.rewriting.inliner import Callee, Inliner
from dtensor.passes.rewriting.loops import hoist_invariants, steady_reads, trip_count
from dtensor.passes.rewriting.sink_writes import sink_resource_writes
from dtensor.passes.rewriting.splits import merge_siblings
from dtensor.passes.speed import gc_paused, picked
from expanders.core.emitter import types_of
from expanders.core.signature import Literal, Signature, Types, signature
from expanders.resources import ResourceOp
from layouts import ANY, DTensorError, Layout, TensorType
from layouts.errors import require_instance

Renaming = dict[Value, Value]


class Step(enum.Flag):
    """What a rebuild does besides copying. With no INLINE, each call gets its own copy of its function."""

    INLINE = enum.auto()
    FOLD = enum.auto()
    CSE = enum.auto()
    IDIOMS = enum.auto()
    LOOPS = enum.auto()
    SINK_WRITES = enum.auto()
    DEAD_CODE = enum.auto()


EVERY_STEP = ~Step(0)


def simplify(graph: Graph, steps: Step = EVERY_STEP) -> Graph:
    require_instance(graph, Graph, "a graph", "Make one with dt.trace or dt.load; a plan has its own as .source.")
    with gc_paused():
        if steps is EVERY_STEP and _has_shapes_to_learn(graph):
            from dtensor.passes.rewriting.refine import refine

            graph = refine(simplify(graph, Step.INLINE), {})
        rewriter = _Rewriter(graph, steps)
        simplified = rewriter.rebuild()
        if Step.DEAD_CODE in steps:
            remove_dead_code(simplified.body)
        if Step.SINK_WRITES in steps and rewriter.has_parallel_regions:
            sink_resource_writes(simplified)
            if Step.DEAD_CODE in steps:
                remove_dead_code(simplified.body)
        if Step.IDIOMS in steps:
            if not rewriter.kinds.isdisjoint(windows.KINDS):
                windows.align_windows(simplified.body)
            if not rewriter.kinds.isdisjoint(ranges.KINDS):
                merge_siblings(simplified.body)
    return simplified


def _has_shapes_to_learn(graph: Graph) -> bool:
    """Whether functions take or give `?` sizes that the graph's inputs settle."""
    borders = (x for function in graph.functions.values() for x in (*function.body.args, *function.body.results))
    return not all(x.type.is_static for x in borders) and all(x.type.is_static for x in graph.inputs)


def _on_scalars(sig: Signature, types: Types) -> Signature:
    """The elementwise op on `types`, some of which are scalars in place of arrays."""
    results = sig.results if sig.results[0].shape in [t.shape for t in types] else None
    narrow = sig.memo[types] = signature(sig.expander, types, sig.attrs, results)
    return narrow


class _Site(NamedTuple):
    """The placement of the call whose ops are being copied."""

    cluster: Cluster
    is_multi_device: bool


class _Forgetful(dict[object, Sequence[Value]]):
    def __setitem__(self, key: object, results: Sequence[Value]) -> None:
        """Keeps nothing, so that no op is found again."""


class _Rewriter(Builder):
    """A builder that simplifies each op as it is added."""

    def __init__(self, graph: Graph, steps: Step) -> None:
        super().__init__(graph.name, graph.mesh)
        self.graph, self.next_id, self.steps = graph, graph.next_id, steps
        self.inliner, self.inlines = Inliner(graph), Step.INLINE in steps
        self.folder = FOLDER.get() if Step.FOLD in steps else None
        self.idioms = IDIOMS if Step.IDIOMS in steps else {}
        self.seen: dict[object, Sequence[Value]] = {} if Step.CSE in steps else _Forgetful()
        self.reads: dict[TensorType, dict[object, Sequence[Value]]] = {}  # since the last write to a handle of a type
        self.has_parallel_regions = self.has_variables = False
        self.kinds: set[str] = set()  # of the pure ops that were added
        self.constants: set[Value] = set()
        self.splats: dict[Value, Value] = {}  # from the broadcast of a scalar to that scalar
        self.named: dict[Value, list[str]] = {}
        for name, value in graph.names.items():
            if value.op:
                self.named.setdefault(value, []).append(name)

    def rebuild(self) -> Graph:
        graph = self.graph
        renaming = {x: self.input(x.name, x.type) for x in graph.inputs}
        self.names.update({name: renaming[x] for name, x in graph.names.items() if x in renaming})
        self.body.results = self.copy_ops(graph.body, renaming, (), None)
        return graph.copy(body=self.body, functions={}, names=graph.names | self.names, next_id=self.next_id)

    def copy_ops(self, block: Block, renaming: Renaming, callers: tuple[str, ...], site: _Site | None) -> list[Value]:
        """Add the ops of `block` and return its results. Calls go on a stack of our own, so depth is free."""
        stack: list[tuple[Iterator[Op], Block, Renaming, _Site | None, Op, Callee]] = []
        remaining, named, active = iter(block.ops), self.named, list(callers)
        while True:
            for op in remaining:
                operands = picked(renaming, op.operands)
                if op.location or not active:  # an inlined op with no line of its own takes its caller's
                    self.location = op.location
                self.cluster = nested(op.cluster, *site) if site else op.cluster
                if op.sig.kind == "call":
                    callee = self.enter(op, active)
                    if callee.needs_casts:
                        operands = self.cast(op, operands, callee.body.args)
                    inner = _Site(self.cluster, bool(callee.attrs.get("multi_device"))) if self.cluster else None
                    if self.inlines and not callee.stays:
                        stack.append((remaining, block, renaming, site, op, callee))
                        block, site, renaming = callee.body, inner, renaming if op.regions else {}
                        remaining = iter(block.ops)
                        renaming.update(zip(block.args, operands, strict=True))
                        break
                    results = self.specialise(op, callee, operands, renaming, active, inner)
                elif op.regions:
                    results = self.copy_region_op(op, operands, renaming, tuple(active), site)
                else:
                    results = self.add(op.sig, operands, (), None if active else op.id)
                if len(results) == 1 and not named:
                    renaming[op.results[0]] = results[0]
                else:
                    self.bind(op, results, renaming)
            else:
                returned = [renaming[x] for x in block.results]
                if not stack:
                    return returned
                active.pop()
                remaining, block, renaming, site, call, callee = stack.pop()
                self.bind(call, self.cast(call, returned, call.results) if callee.needs_casts else returned, renaming)

    def enter(self, call: Op, active: list[str]) -> Callee:
        name = "" if call.regions else call.attrs["callee"]
        if name and name in active:
            raise DTensorError(f"the function {name!r} calls itself", "Write the recursion as a loop.", call.place)
        active.append(name)
        if self.next_id > self.graph.next_id + MAX_OPS:
            raise DTensorError(f"inlining makes over {MAX_OPS:,} ops", "Use a loop.", call.place)
        return self.inliner.callee(call)

    def cast(self, call: Op, values: Sequence[Value], declared: Sequence[Value]) -> tuple[Value, ...]:
        """`values` with the types that the other side of a call declares."""
        given, wanted = [x.type for x in values], [x.type for x in declared]
        if len(given) != len(wanted) or not all(map(compatible, given, wanted)):
            raise DTensorError(f"the call passes {given} for {wanted}", "Make the types agree.", call.place)
        return tuple(x if x.type is to else self.cast_to(x, to) for x, to in zip(values, wanted, strict=True))

    def cast_to(self, x: Value, to: TensorType) -> Value:
        return super().add(signature("cast", (x.type,), {"shape": to.shape}, (to,)), [x])[0]

    def specialise(
        self,
        call: Op,
        callee: Callee,
        operands: Sequence[Value],
        renaming: Renaming,
        active: list[str],
        site: _Site | None,
    ) -> Sequence[Value]:
        """A call that stays gets its own copy of the function, so that each site has its own layouts."""
        region = self.copy_region(callee.body, {}, renaming if call.regions else {}, tuple(active), site)
        active.pop()
        results = self.region_op("call", operands, [region], [x.type for x in region.results], **callee.attrs)
        if not active:
            self.block.ops[-1].id = call.id
        return self.cast(call, results, call.results)

    def bind(self, op: Op, results: Sequence[Value], renaming: Renaming) -> None:
        """Let `results` stand for the op's, under their names and annotations."""
        for old, new in zip(op.results, results, strict=True):
            for name in self.named.get(old, ()):
                layout = self.graph.annotations.get(name)
                if layout is None and self.mesh and any(name in group for group in self.graph.same_layout):
                    layout = Layout([ANY] * new.rank, self.mesh)
                if layout and not (op.kind == "relayout" and op.attrs["layout"] is layout):
                    (new,) = super().add(signature("relayout", (new.type,), {"layout": layout}), (new,))
                self.names[name] = new
                new.label = new.label or name
            renaming[old] = new

    def add(
        self, sig: Signature, operands: Sequence[Value], regions: tuple[Block, ...] = (), keep_id: int | None = None
    ) -> Sequence[Value]:
        """`keep_id` is the id of the op being rebuilt, for the op that takes its place."""
        expander, operands = sig.expander, tuple(operands)
        if regions or expander.has_effects:
            return super().add(sig, operands, regions) if regions else self.add_effect(sig, operands, keep_id)
        if expander.is_elementwise:
            # Scalars take the place of their broadcasts, which would tie unrelated layouts.
            given, operands, splats = operands, (), self.splats
            for x in given:
                operands += (splats[x] if x in splats else x,)  # noqa: SIM401 (quicker)
            if operands != given:
                whole, types = sig, types_of(operands)
                sig = whole.memo.get(types) or _on_scalars(whole, types)
                if sig.results != whole.results:
                    return [self.broadcast(self.add(sig, operands, (), keep_id)[0], whole.results[0].shape, ())]
        key, kind, constants = (sig, self.cluster, operands), sig.kind, self.constants
        if key in self.seen:
            return self.seen[key]
        may_fold = operands and operands[0] in constants and kind not in NEVER_FOLDED
        if may_fold and constants.issuperset(operands) and (results := self.fold(sig, operands)):
            self.seen[key] = results
            return results
        if kind in self.idioms:
            for rewrite in self.idioms[kind]:
                if (rewritten := rewrite(self, sig, operands)) is not None:
                    self.seen[key] = rewritten
                    return rewritten
        if keep_id is None:
            keep_id = self.next_id
            self.next_id += 1
        op = new_op(sig, operands, keep_id, self.location, self.cluster)
        self.block.ops.append(op)
        self.kinds.add(kind)
        if kind == "constant":
            self.constants.add(op.results[0])
        elif kind == "broadcast_in_dim" and not sig.operands[0].rank and self.idioms:
            self.splats[op.results[0]] = operands[0]
        self.seen[key] = op.results
        return op.results

    def add_effect(self, sig: Signature, operands: Sequence[Value], keep_id: int | None) -> Sequence[Value]:
        """An op with effects is never folded or dropped. Only a read can repeat one, if no write came between."""
        expander = sig.expander
        if not isinstance(expander, ResourceOp):
            self.reads.clear()
        elif expander.is_indexed and expander.decompose:
            return expander.decompose(self, *operands, **sig.attrs)
        elif expander.writes:
            self.reads.pop((sig.operands or sig.results)[0], None)
        self.has_variables |= isinstance(expander, ResourceOp)
        is_shared = sig.kind == "read_variable" and Step.CSE in self.steps
        reads = self.reads.setdefault(sig.operands[0], {}) if is_shared else {}
        key = tuple(operands)
        if key not in reads:
            reads[key] = super().add(sig, operands)
            if keep_id is not None:
                self.block.ops[-1].id = keep_id
        return reads[key]

    def fold(self, sig: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        arrays = self.folder.fold(sig, [x.op.attrs["value"].array for x in operands if x.op]) if self.folder else ()
        return [self.op("constant", value=Literal(array)) for array in arrays]

    def copy_region_op(
        self, op: Op, operands: Sequence[Value], renaming: Renaming, callers: tuple[str, ...], site: _Site | None
    ) -> Sequence[Value]:
        # A carry that the body hands on untouched is no carry: the regions use the outer value.
        fixed, tidies_loop = {}, op.kind == "while" and Step.LOOPS in self.steps
        if tidies_loop:
            body = op.regions[1]
            fixed = {i: x for i, x in enumerate(operands) if body.results[i] is body.args[i]}
        self.has_parallel_regions |= op.kind == "parallel_execute"
        regions = tuple(self.copy_region(region, fixed, renaming, callers, site) for region in op.regions)
        operands, attrs = [x for i, x in enumerate(operands) if i not in fixed], dict(op.attrs)
        if tidies_loop:
            regions[1].results = [x for i, x in enumerate(regions[1].results) if i not in fixed]
            if (trips := trip_count(operands, *regions)) is not None:
                attrs["trip_count"] = trips
            # A read can fail, so it leaves only a loop that is known to run.
            reads = steady_reads(regions) if self.has_variables and attrs.get("trip_count") else ()
            for region in regions:
                self.block.ops += hoist_invariants(region, reads)
        types = tuple(x.type for i, x in enumerate(op.results) if i not in fixed)
        sig = signature(op.sig.expander, tuple(x.type for x in operands), attrs, types)
        results = iter(self.add(sig, operands, regions))
        if not callers:
            self.block.ops[-1].id = op.id
        return [fixed.get(i) or next(results) for i in range(len(op.results))]

    def copy_region(
        self, region: Block, fixed: dict[int, Value], renaming: Renaming, callers: tuple[str, ...], site: _Site | None
    ) -> Block:
        renaming.update({x: fixed.get(i) or new_value(x.type) for i, x in enumerate(region.args)})
        known, location, cluster = len(self.seen), self.location, self.cluster
        self.reads.clear()
        with self.inside(Block(renaming[x] for i, x in enumerate(region.args) if i not in fixed)) as block:
            block.results = self.copy_ops(region, renaming, callers, site)
        while len(self.seen) > known:  # what the region made is not visible after it
            self.seen.popitem()
        self.reads.clear()
        self.location, self.cluster = location, cluster
        return block
