"""Makes chains of slices, pads and concatenates one range exchange, and keeps them off iotas and broadcasts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from dtensor.passes.rewriting.idioms import idiom, splat
from dtensor.passes.rewriting.placing import counting, fill_of, is_large_update, overwritten, sliced
from dtensor.passes.rewriting.ranges import KINDS, Piece, Ranges, build, composed, cut, joined, ranges_of, ranges_of_op
from expanders.core.signature import Signature
from layouts import Shape, TensorType

Results = Sequence[Value] | None
MAX_BORDER = 8
_READABLE = KINDS | {"broadcast_in_dim", "reverse"}


def _producer(x: Value) -> str:
    return x.op.sig.kind if x.op else ""


@idiom("slice", "dynamic_slice")
def drop_idle_slice(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Results:
    return operands[:1] if sig.operands[0] is sig.results[0] else None


@idiom("pad")
def pad_as_slice(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Results:
    """The gradient of a pad is a pad that only removes."""
    low, shape = sig.attrs["low"], sig.results[0].shape
    if max(low + sig.attrs["high"] + sig.attrs["interior"], default=0) > 0 or not sig.results[0].size:
        return None
    return [sliced(builder, operands[0], [(-a, 1, n) for a, n in zip(low, shape, strict=True)])]


@idiom("slice")
def slice_at_the_source(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Results:
    (x,), start, strides, shape = operands, sig.attrs["start"], sig.attrs["strides"], sig.results[0].shape
    if not x.op or not sig.results[0].size:
        return None
    attrs = x.op.attrs
    if x.op.kind == "iota":
        return [counting(builder, x.op, shape, start[attrs["dim"]], strides[attrs["dim"]])]
    if x.op.kind == "broadcast_in_dim":
        (small,) = x.op.operands
        cuts = [
            (start[d], strides[d], shape[d]) if n > 1 else (0, 1, 1)
            for d, n in zip(attrs["dims"], small.shape, strict=True)
        ]
        return [builder.broadcast(sliced(builder, small, cuts), shape, attrs["dims"])]
    if x.op.kind == "slice":
        both = zip(attrs["start"], attrs["strides"], start, strides, shape, strict=True)
        return [sliced(builder, x.op.operands[0], [(a + b * s, s * t, n) for a, s, b, t, n in both])]
    return None


@idiom(*sorted(KINDS))
def compose_ranges(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Results:
    if sig.kind == "concatenate" and len(operands) == 1:
        return operands
    if not any(_producer(x) in _READABLE or not x.type.size for x in operands):
        return None
    original = ranges = ranges_of_op(sig, operands)
    if ranges is None:
        return None
    if sig.kind == "concatenate":
        ((dim, parts),) = ranges.dims.items()
        plain = Ranges({dim: joined(piece for x, _, _ in parts for piece in _pieces_of_part(x, dim))})
        if (len(parts) < len(operands) or plain != ranges) and (plain.arrays() or len(plain.fills()) == 1):
            ranges = plain
    while (inner := _see_through(ranges, sig.results[0])) and (shorter := composed(ranges, inner)):
        ranges = shorter
    return None if ranges is original else [build(builder, ranges, sig.results[0].shape)]


def _pieces_of_part(x: Value, dim: int) -> list[Piece]:
    """One operand of a concatenate. A border of a repeated or reflected edge is that edge, element by element."""
    count, op = x.shape[dim], x.op
    if op and count <= MAX_BORDER and not fill_of(x):
        edge = op.operands[0] if op.kind in ("reverse", "broadcast_in_dim") else x
        if op.kind == "reverse" and op.attrs["dims"] == (dim,) and ranges_of(edge):
            return [(edge, k, 1) for k in reversed(range(count))]
        if op.kind == "broadcast_in_dim":
            spread = [d for d, n in zip(op.attrs["dims"], edge.shape, strict=True) if n > 1]
            edge = edge.op.operands[0] if edge.op and edge.op.kind == "reshape" else edge
            is_in_place = spread == [d for d, n in enumerate(edge.shape) if n > 1]
            if edge.type is x.type.with_dim(dim, 1) and is_in_place and ranges_of(edge):
                return [(edge, 0, 1)] * count
    return [(fill_of(x) or x, 0, count)]


def _see_through(ranges: Ranges, result: TensorType) -> dict[Value, Ranges]:
    """The arrays to read straight from their own sources. A small slice stays, as the cheap place to relayout."""
    arrays = ranges.arrays()
    inner = {x: found for x in arrays if (found := ranges_of(x))}
    used = Counter({x: x.type.size for x in arrays})
    for x, found in inner.items():
        used.update(dict.fromkeys(found.arrays(), x.type.size))
    sources = {y for x in arrays for y in (inner[x].arrays() if x in inner else [x])}
    stays_in_place = [y.type for y in sources] == [result]
    if not stays_in_place and (len(arrays) > 1 or result.size > 2 * sum([x.type.size for x in arrays])):
        inner = {x: found for x, found in inner.items() if all(2 * used[y] >= y.type.size for y in found.arrays())}
    others = {x: {d: p for d, p in found.dims.items() if d not in ranges.dims} for x, found in inner.items()}
    if len(inner) == len(arrays) and all(a == b for a, b in itertools.pairwise(others.values())):
        return inner
    return {x: found for x, found in inner.items() if not others[x]}


@idiom("add")
def join_padded_parts(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Results:
    """A sum of zero-padded parts that do not overlap, as in the gradient of a split, is their concatenation."""
    first, second = operands
    if not (first.op and first.op.sig.kind in KINDS and second.op and second.op.sig.kind in KINDS):
        return None
    a, b = _of_one_dim(builder, first), _of_one_dim(builder, second)
    if not a or not b or a.dims.keys() != b.dims.keys():
        return None
    ((dim, left),), pieces, reached = a.dims.items(), [], 0
    for piece in left:
        facing = cut(b.dims[dim], reached, piece[2])
        if not _is_zero(piece) and not all(map(_is_zero, facing)):
            return None
        pieces += facing if _is_zero(piece) else [piece]
        reached += piece[2]
    ranges = Ranges({dim: joined(pieces)})
    return [build(builder, ranges, first.shape)] if ranges.arrays() else None


def _of_one_dim(builder: Builder, x: Value) -> Ranges | None:
    """The ranges of `x` along one dimension, with a slice in place of its crops of the others."""
    ranges = ranges_of(x)
    if not ranges or len(ranges.dims) == 1:
        return ranges
    crops = {d: pieces for d, pieces in ranges.dims.items() if len(pieces) == 1 and pieces[0][0].rank}
    if len(ranges.dims) > len(crops) + 1 or len(ranges.dims) == len(crops):
        return None
    (dim,), (source,) = ranges.dims.keys() - crops.keys(), ranges.arrays()
    cropped = build(builder, Ranges(crops), x.type.with_dim(dim, source.shape[dim]).shape)
    return Ranges({dim: [(cropped if y.rank else y, start, count) for y, start, count in ranges.dims[dim]]})


def _is_zero(piece: Piece) -> bool:
    return not piece[0].rank and splat(piece[0]) == 0


def _known_starts(whole: Shape, sizes: Shape, starts: Sequence[Value]) -> list[int] | None:
    """The clamped starts, if they are constants wherever they matter."""
    known = []
    for n, size, start in zip(whole, sizes, starts, strict=True):
        value = 0 if n == size else splat(start)
        if value is None:
            return None
        known.append(min(max(int(value), 0), n - size))
    return known


@idiom("dynamic_slice")
def static_slice(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Results:
    x, sizes = operands[0], sig.attrs["sizes"]
    if fill := fill_of(x):
        return [builder.broadcast(fill, sizes, ())]
    starts = _known_starts(x.shape, sizes, operands[1:])
    return None if starts is None else [sliced(builder, x, [(a, 1, n) for a, n in zip(starts, sizes, strict=True)])]


@idiom("dynamic_update_slice")
def static_update(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Results:
    """A large update at a known place can stay sharded, and shift into position."""
    x, update, *rest = operands
    if update.type is x.type or not update.type.size:
        return [update if update.type is x.type else x]
    low = _known_starts(x.shape, update.shape, rest)
    if low is None or not is_large_update(x.shape, update.shape):
        return None
    return [overwritten(builder, x, update, low, (1,) * x.rank)]
