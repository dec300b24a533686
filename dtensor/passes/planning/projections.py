"""Splits fused projections, such as a QKV or an LSTM's gates, so that weights are cut and not activations.

Slices of a contraction's result seldom line up with its shards, and the exchange that they need grows with the
tokens. One contraction for each slice, on that slice of the weight, sends a fixed amount. The mirror image, a
concatenation that feeds contractions, is what the backward pass has.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dtensor.ir.builder import Builder
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Op, Value, inputs_of, new_op
from dtensor.passes.planning.columns import Candidates
from dtensor.passes.rewriting.simplify import simplify
from dtensor.plan import Plan
from expanders.contraction import free_dims
from expanders.core.signature import Signature
from layouts import Shape
from layouts.types import kind_of

MAX_DEPTH = 8
"""How many ops may lie between a contraction and the slices or the concatenation."""

MAX_PARTS = 8
_BORDERS = frozenset({"concatenate", "slice", "splice"})

Parts = dict[tuple[Value, "Cut"], Sequence[Value]]
Users = Mapping[Value, Sequence[Op | None]]


class Cut(NamedTuple):
    """Parts along `dim`, from each edge to the next."""

    dim: int
    edges: Shape

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.edges))


class _Step(NamedTuple):
    """An op that runs once for each part. With no cut of its result, the parts' results add up."""

    op: Op
    operands: Sequence[Cut | None]
    result: Cut | None


class _Site(NamedTuple):
    """`fused` is what `borders` slice, or what they concatenate. `steps` are in the order that they run."""

    fused: Value
    cut: Cut
    borders: Sequence[Op]
    steps: Sequence[_Step]
    runs: float  # how often its block does

    def is_sharded(self, plan: Plan) -> bool:
        """Whether the plan makes or takes any of the site's values split along the cut."""
        cuts = [(op, [self.cut] * (len(op.operands) + len(op.results))) for op in self.borders]
        for op, along in cuts + [(op, [*operands, result]) for op, operands, result in self.steps]:
            layouts = [list(map(plan.made.get, (*op.operands, *op.results)))]
            if strategy := plan.strategies.get(op):
                layouts.append([*strategy.operands, *strategy.results])
            if any(x and cut and x.dims[cut.dim] for each in layouts for x, cut in zip(each, along, strict=True)):
                return True
        return False

    def weights(self) -> Iterator[Value]:
        """On the far side of each contraction, what is cut or joined in place of `fused`."""
        is_join = self.borders[0].kind == "concatenate"
        carried = {self.fused, *(step.op.results[0] for step in self.steps if step.op.kind != "dot_general")}
        for op, operands, result in self.steps:
            if op.kind == "dot_general":
                if is_join and result:
                    yield op.results[0]
                yield from (x for x, cut in zip(op.operands, operands, strict=True) if cut and x not in carried)


def split_projections(plan: Plan) -> Graph | None:
    """The plan's graph with its sharded projections split, simplified again. None if no split could save traffic."""
    graph, flow = plan.graph, plan.flow
    if flow.meshes or flow.clusters:
        return None
    blocks = {block: scope.weight for block, scope in flow.scopes.items() if isinstance(block, Block)}
    borders = {
        node.op: cut
        for node, offered in plan.candidates.items()
        if node.op and node.sig.kind in _BORDERS and (cut := _cut_by(node.sig)) and _may_split(offered, cut)
    }
    sites = [site for block, runs in blocks.items() if borders for site in _sites(block, runs, borders)]
    served = Counter[Value]()  # the elements of activations that each weight's cut saves cutting
    for site in sites:
        served.update(dict.fromkeys(site.weights(), site.fused.type.size * site.runs))
    sites = [site for site in sites if any(x.type.size < served[x] for x in site.weights()) and site.is_sharded(plan)]
    if not sites:
        return None
    splitter = _Splitter(graph)
    for site in sites:
        splitter.split(site)
    return simplify(graph.copy(body=splitter.edited(graph.body), next_id=splitter.next_id))


def _may_split(offered: Candidates, cut: Cut) -> bool:
    """Whether some axis reaches the dimension that the op cuts."""
    return any(strategy.operands[0].dims[cut.dim] for strategy in offered.strategies)


def _sites(block: Block, runs: float, cuts: Mapping[Op, Cut]) -> Iterator[_Site]:
    contracted = {_source(x) for op in block.ops if op.sig.kind == "dot_general" for x in op.operands}
    borders = {op: cuts[op] for op in block.ops if op in cuts} if contracted else {}
    if not any(
        op in contracted if op.kind == "concatenate" else any(_upstream(op.operands[0], cut, bool, MAX_DEPTH))
        for op, cut in borders.items()
    ):
        return  # as most blocks do, before the work of finding every value's users
    users: dict[Value, list[Op | None]] = defaultdict(list)
    for op in block.ops:
        for x in inputs_of(op) if op.regions else op.operands:
            users[x].append(op)
    for x in block.results:
        users[x].append(None)
    own, taken = set(block.ops), set[Op]()

    def is_private(x: Value) -> bool:
        return x.op in own and len(users[x]) == 1

    for border, cut in borders.items():
        if border.kind == "concatenate":
            fused, ends = border.results[0], [border]
            steps = list(_downstream(fused, cut, users, MAX_DEPTH))
        else:
            fused = border.operands[0]
            ends = [op for op in users[fused] if op and op in borders and op.kind != "concatenate"]
            if border is not ends[0] or len(ends) < len(users[fused]) or not (tiling := _tiling(fused, ends)):
                continue
            cut = tiling
            steps = list(_upstream(fused, cut, is_private, MAX_DEPTH)) if fused.op in own else []
        ops = [step.op for step in steps]
        if any(op.kind == "dot_general" for op in ops) and len(set(ops)) == len(ops) and taken.isdisjoint(ops):
            taken.update(ops)
            yield _Site(fused, cut, ends, steps, runs)


def _source(x: Value) -> Op | None:
    """The op that makes the elements of `x`, before they are rearranged or cast."""
    op = x.op
    for _ in range(MAX_DEPTH):
        if op is None or op.sig.kind not in ("reshape", "transpose", "convert"):
            break
        op = op.operands[0].op
    return op


def _spans(sig: Signature) -> list[tuple[int, int, int]]:
    """The dimension, start and end of each result of a slice or a splice, if each is one plain range."""
    if sig.kind == "slice":
        each = zip(itertools.count(), sig.attrs["start"], sig.attrs["limit"])
        spans = [(d, start, end) for d, start, end in each if end - start < sig.operands[0].shape[d]]
        return spans if len(spans) == 1 == max(sig.attrs["strides"]) else []
    recipes = sig.attrs["recipes"] if sig.kind == "splice" and len(sig.operands) == 1 else ()
    spans = [(d, start, start + count) for recipe in recipes for d, pieces in recipe for _, start, count in pieces]
    return spans if len(spans) == len(recipes) and all(recipes) else []


def _cut_by(sig: Signature) -> Cut | None:
    """Where an op cuts or joins, if that is all that it does."""
    if Cut not in sig.memo:
        if sig.kind == "concatenate":
            dim = sig.attrs["dim"]
            edges = [0, *itertools.accumulate(x.shape[dim] for x in sig.operands)]
            is_plain = len(set(edges)) == len(edges)
        else:
            spans = _spans(sig)
            dim, edges = spans[0][0] if spans else 0, sorted({edge for _, *ends in spans for edge in ends})
            is_plain = len({d for d, _, _ in spans}) == 1
        sig.memo[Cut] = Cut(dim, tuple(edges)) if is_plain and len(edges) <= MAX_PARTS + 1 else None
    cut: Cut | None = sig.memo[Cut]
    return cut


def _tiling(fused: Value, slices: Sequence[Op]) -> Cut | None:
    """The cut of which `slices` are all the parts."""
    spans = sorted({span for op in slices for span in _spans(op.sig)})
    cut = Cut(spans[0][0], (0, *(end for _, _, end in spans)))
    is_whole = [(cut.dim, *span) for span in cut.spans] == spans and cut.edges[-1] == fused.shape[cut.dim]
    return cut if is_whole and len(spans) <= MAX_PARTS else None


def _upstream(x: Value, cut: Cut, is_private: Callable[[Value], bool], depth: int) -> Iterator[_Step]:
    """The ops from contractions to `x`. Nothing else uses what they make, so no work is done twice."""
    op = x.op
    if op is None or not depth:
        return
    if op.kind == "dot_general":
        if cut.dim >= len(op.attrs["batch"][0]):
            side, dim = _free_dims(op)[cut.dim - len(op.attrs["batch"][0])]
            yield _Step(op, [cut._replace(dim=dim) if i == side else None for i in range(2)], cut)
        return
    if op.kind == "reshape":
        cuts = [_reshaped(cut, x.shape, op.operands[0].shape)]
    elif op.kind == "transpose":
        cuts = [cut._replace(dim=op.attrs["perm"][cut.dim])]
    else:
        cuts = [cut if _is_elementwise(op) and y.rank else None for y in op.operands]
    private = [(y, its) for y, its in zip(op.operands, cuts, strict=False) if its and is_private(y)]
    if earlier := [step for y, its in private for step in _upstream(y, its, is_private, depth - 1)]:
        yield from earlier
        yield _Step(op, cuts, cut)


def _downstream(x: Value, cut: Cut, users: Users, depth: int) -> Iterator[_Step]:
    """The ops from `x` to contractions, and to reductions, such as the gradient of a bias."""
    for op in users[x] if depth else ():
        if op is None or op.operands.count(x) != 1:
            continue
        if op.kind == "dot_general":
            yield from _contraction_step(op, op.operands.index(x), cut)
        elif op.kind == "reduce" and len(op.results) == 1 and cut.dim not in op.attrs["dims"]:
            yield _Step(op, [cut, None], cut._replace(dim=cut.dim - sum(d < cut.dim for d in op.attrs["dims"])))
        elif (after := _carried(op, cut)) and (later := list(_downstream(op.results[0], after, users, depth - 1))):
            yield _Step(op, [cut], after)
            yield from later


def _carried(op: Op, cut: Cut) -> Cut | None:
    """The cut of the result of an op that only rearranges or casts."""
    if op.kind == "reshape":
        return _reshaped(cut, op.operands[0].shape, op.results[0].shape)
    if op.kind == "transpose":
        return cut._replace(dim=op.attrs["perm"].index(cut.dim))
    return cut if op.kind == "convert" else None


def _contraction_step(op: Op, side: int, cut: Cut) -> Iterator[_Step]:
    contract, free = op.attrs["contract"], _free_dims(op)
    if (side, cut.dim) in free:
        dim = len(op.attrs["batch"][0]) + free.index((side, cut.dim))
        yield _Step(op, [cut if i == side else None for i in range(2)], cut._replace(dim=dim))
    elif cut.dim in contract[side] and kind_of(op.results[0].dtype) != "b":
        yield _Step(op, [cut._replace(dim=dims[contract[side].index(cut.dim)]) for dims in contract], None)


def _free_dims(op: Op) -> list[tuple[int, int]]:
    """The operand and the dimension behind each dimension of a contraction's result, after the batch."""
    sides = zip(op.operands, op.attrs["batch"], op.attrs["contract"], strict=True)
    return [(side, d) for side, (x, batch, summed) in enumerate(sides) for d in free_dims(x.rank, batch, summed)]


def _is_elementwise(op: Op) -> bool:
    return op.sig.expander.is_elementwise and op.kind != "relayout" and len(op.results) == 1


def _reshaped(cut: Cut, before: Shape, after: Shape) -> Cut | None:
    """The same parts in another shape, if they are ranges of one dimension there too."""
    lead, size = math.prod(before[: cut.dim]), before[cut.dim]
    for dim, n in enumerate(after):
        if n > 1 and math.prod(after[:dim]) == lead and not any(edge * n % size for edge in cut.edges):
            return Cut(dim, tuple(edge * n // size for edge in cut.edges))
    return None


class _Splitter(Builder):
    """Makes the ops that replace others. They take over the old ops' values, and the old graph stays as it is."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.next_id = graph.next_id
        self.replacements: dict[Op, list[Op]] = {}

    def split(self, site: _Site) -> None:
        parts: Parts = {}
        if site.borders[0].kind == "concatenate":
            parts[site.fused, site.cut] = site.borders[0].operands
        for step in site.steps:
            self._replace(step.op, functools.partial(self._by_parts, step, parts))
        for border in site.borders:
            if border.kind != "concatenate":
                chosen = [
                    parts[site.fused, site.cut][site.cut.edges.index(start)] for _, start, _ in _spans(border.sig)
                ]
                self._replace(border, functools.partial(list, chosen))

    def _replace(self, op: Op, build: Callable[[], Sequence[Value]]) -> None:
        self.block, self.location = Block(), op.location
        for old, new in zip(op.results, build(), strict=True):
            self.op("reshape", new, shape=new.shape)
            self.block.ops[-1].results = (old,)
        self.replacements[op] = self.block.ops

    def _by_parts(self, step: _Step, parts: Parts) -> list[Value]:
        """Gives the whole result too, which is dead code unless something else uses it."""
        op, cut = step.op, step.result
        columns = [
            (parts.get((x, its)) or [self.slice_dim(x, its.dim, *span) for span in its.spans])
            if its
            else itertools.repeat(x)
            for x, its in zip(op.operands, step.operands, strict=True)
        ]
        results = []
        for i, operands in enumerate(zip(*columns, strict=False)):
            attrs = dict(op.attrs)
            if cut and op.kind == "reshape":
                attrs["shape"] = op.results[0].type.with_dim(cut.dim, cut.edges[i + 1] - cut.edges[i]).shape
            results.append(self.op(op.kind, *operands, **attrs))
        if cut is None:
            return [functools.reduce(functools.partial(self.op, "add"), results)]
        parts[op.results[0], cut] = results
        return [self.concatenate(results, cut.dim)]

    def edited(self, block: Block) -> Block:
        copy = Block(block.args)
        copy.results = block.results
        for op in block.ops:
            if op.regions:
                twin = new_op(op.sig, op.operands, op.id, op.location, op.cluster, tuple(map(self.edited, op.regions)))
                twin.results = op.results
                copy.ops.append(twin)
            else:
                copy.ops += self.replacements.get(op, (op,))
        return copy
