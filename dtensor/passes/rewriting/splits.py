"""Makes sibling slices and shifts of one value a single splice, so that they share one range exchange.

The parts of a fused QKV then fill the same permutes, and a stencil's neighbours share one halo. It edits a
block that the caller just made.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator

from dtensor.ir.ops import Block, Op, Value, new_op
from dtensor.passes.rewriting.ranges import KINDS, Ranges, ranges_of_op, splice_of
from dtensor.passes.speed import spliced

SMALL_PART = 8
"""A part this many times smaller than its source does better alone, as a partial sum, unless such parts tile it."""

Siblings = dict[Op, Ranges]


def merge_siblings(block: Block) -> None:
    families: dict[tuple[Value, object], Siblings] = defaultdict(dict)
    for op in block.ops:
        if op.sig.kind in KINDS:
            if (ranges := ranges_of_op(op.sig, op.operands)) and (source := _source(ranges)):
                families[source, op.cluster][op] = ranges
        elif op.regions:
            for region in op.regions:
                merge_siblings(region)
    replaced: dict[Op, list[Op]] = {}
    own = set(block.ops) if families else ()
    for (source, _), family in families.items():
        for siblings in _groups(source, family) if len(family) > 1 else ():
            if len(siblings) > 1:
                replaced |= dict.fromkeys(siblings, _merged(siblings, own))
    if replaced:
        block.ops = list(dict.fromkeys(spliced(block.ops, replaced)))


def _source(ranges: Ranges) -> Value | None:
    """The largest array that it reads. None if it could not move up, since a scalar of its own is no constant."""
    largest = None
    for x in ranges.sources():
        if not x.type.rank:
            if x.op is None or x.op.kind != "constant":
                return None
        elif largest is None or x.type.size > largest.type.size:
            largest = x
    return largest


def _groups(source: Value, family: Siblings) -> Iterator[Siblings]:
    """A stencil that reaches across corners is one group; otherwise each dimension has its own."""
    has_corners = any(len(ranges.dims) > 1 for ranges in family.values())  # seldom, and quick to rule out
    stencil = {op: ranges for op, ranges in family.items() if has_corners and _is_shift_of(source, op, ranges)}
    fills = {x for ranges in stencil.values() for x in ranges.fills()}
    if len(stencil) > 1 and len(fills) < 2 and any(len(ranges.dims) > 1 for ranges in stencil.values()):
        yield stencil
        family = {op: ranges for op, ranges in family.items() if op not in stencil}
    by_dim: dict[int, Siblings] = defaultdict(dict)
    for op, ranges in family.items():
        if len(ranges.dims) == 1 and op.results[0].shape[dim := min(ranges.dims)] > 1:
            by_dim[dim][op] = ranges
    for siblings in by_dim.values():
        small = {op for op in siblings if op.results[0].type.size * SMALL_PART < source.type.size}
        if 2 * sum([op.results[0].type.size for op in small]) < source.type.size:
            siblings = {op: ranges for op, ranges in siblings.items() if op not in small}
        # The splice takes the first sibling's place, where only that one's arrays are sure to exist.
        available = {x for ranges in list(siblings.values())[:1] for x in ranges.arrays()}
        yield {op: ranges for op, ranges in siblings.items() if available.issuperset(ranges.arrays())}


def _is_shift_of(source: Value, op: Op, ranges: Ranges) -> bool:
    sizes = zip(op.results[0].shape, source.shape, strict=True)
    return ranges.arrays() == [source] and all(3 * abs(after - before) <= before for after, before in sizes)


def _merged(siblings: Siblings, own: Container[Op]) -> list[Op]:
    """The constants that the splice needs, then the splice, which takes over the siblings' values."""
    first = next(iter(siblings))
    sig, operands = splice_of(list(siblings.values()))
    splice = new_op(sig, operands, first.id, first.location, first.cluster)
    splice.results = tuple([op.results[0] for op in siblings])
    for x in splice.results:
        x.op = splice
    return [*(x.op for x in operands if x.op and not x.rank and x.op in own), splice]
