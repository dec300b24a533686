"""Slices, pads, concatenates and splices in one form, in which a chain of them composes into one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from expanders.core.signature import Signature, signature
from expanders.exchange import clip, in_a_row
from expanders.slicing import pad_pieces
from expanders.splice import Recipe

KINDS = frozenset({"slice", "pad", "concatenate", "splice"})
MAX_PIECES = 32  # keeps a long chain of concatenates from growing quadratically

Piece = tuple[Value, int, int]  # source, start and count; a scalar source is repeated


class Ranges(NamedTuple):
    """The pieces of each dimension that changes. With several dimensions there is one array and at most one scalar."""

    dims: Mapping[int, Sequence[Piece]]

    def sources(self) -> list[Value]:
        return [*{x: None for pieces in self.dims.values() for x, _, _ in pieces}]

    def arrays(self) -> list[Value]:
        return [*{x: None for pieces in self.dims.values() for x, _, _ in pieces if x.type.rank}]

    def fills(self) -> list[Value]:
        return [*{x: None for pieces in self.dims.values() for x, _, _ in pieces if not x.type.rank}]

    def along(self, dim: int, x: Value) -> Sequence[Piece]:
        """The pieces of `dim`, or all of `x` if that dimension does not change."""
        return self.dims.get(dim) or [(x, 0, x.shape[dim])]


def ranges_of_op(sig: Signature, operands: Sequence[Value]) -> Ranges | None:
    """None for strides, interior padding, empty results, several results, and ops of other kinds."""
    if Ranges not in sig.memo:
        sig.memo[Ranges] = _recipe(sig) if len(sig.results) == 1 and sig.results[0].size else None
    recipe: Recipe | None = sig.memo[Ranges]
    return Ranges({d: [(operands[i], a, n) for i, a, n in pieces] for d, pieces in recipe}) if recipe else None


def ranges_of(x: Value) -> Ranges | None:
    """How `x` is made of other arrays, if it is."""
    ranges = ranges_of_op(x.op.sig, x.op.operands) if x.op and x.op.sig.kind in KINDS else None
    return ranges if ranges and ranges.arrays() else None


def _recipe(sig: Signature) -> Recipe | None:
    attrs, before, after = sig.attrs, sig.operands[0].shape, sig.results[0].shape
    if sig.kind == "slice" and all(step == 1 or n == 1 for step, n in zip(attrs["strides"], after, strict=True)):
        return tuple((d, ((0, attrs["start"][d], n),)) for d, n in enumerate(after) if n != before[d])
    if sig.kind == "pad" and not any(attrs["interior"]):
        amounts = enumerate(zip(attrs["low"], attrs["high"], strict=True))
        return tuple((d, pad_pieces(before[d], low, high)) for d, (low, high) in amounts if low or high)
    if sig.kind == "concatenate":
        return ((attrs["dim"], tuple((i, 0, x.shape[attrs["dim"]]) for i, x in enumerate(sig.operands) if x.size)),)
    return attrs["recipes"][0] if sig.kind == "splice" else None


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """`pieces` with neighbours that continue each other made one."""
    result: list[Piece] = []
    for source, start, count in pieces:
        if result and (last := result[-1])[0] is source and (last[1] + last[2] == start or not source.rank):
            result[-1] = (source, last[1], last[2] + count)
        else:
            result.append((source, start if source.rank else 0, count))
    return result


def cut(pieces: Sequence[Piece], start: int, count: int) -> list[Piece]:
    """`count` places from `start` of what `pieces` make."""
    runs = in_a_row([(i, first, n) for i, (_, first, n) in enumerate(pieces)])
    return [(pieces[i][0], first, n) for _, n, i, first in clip(runs, start, count)]


def composed(outer: Ranges, inner: Mapping[Value, Ranges]) -> Ranges | None:
    """`outer` read straight from the sources of `inner`, if one splice can do that.

    Where `outer` has several arrays, their `inner` must agree in the dimensions that `outer` leaves alone.
    """
    first = next(iter(inner))
    base = inner[first].arrays()[0]
    dims: dict[int, list[Piece]] = {}
    for dim in sorted({*outer.dims, *inner[first].dims}):
        dims[dim] = []
        for x, start, count in outer.along(dim, first):
            dims[dim] += cut(inner[x].along(dim, base), start, count) if x in inner else [(x, start, count)]
    if len(dims) > 1 and len(inner[first].arrays()) > 1:
        # One of several arrays can stand in for `base`, if the result reads no other.
        (joint,) = inner[first].dims
        read = Ranges({joint: dims[joint]}).arrays() or [base]
        if len(read) > 1:
            return None
        dims = {d: [(read[0] if x.rank else x, a, n) for x, a, n in pieces] for d, pieces in dims.items()}
    result = Ranges({d: joined(pieces) for d, pieces in dims.items()})
    if len(result.fills()) > 1 and (len(dims) > 1 or not result.arrays()):
        return None
    return result if max(map(len, result.dims.values())) <= MAX_PIECES else None


def splice_of(many: Sequence[Ranges]) -> tuple[Signature, list[Value]]:
    """The one splice that gives each of `many`, and its operands."""
    operands = sorted(dict.fromkeys([x for ranges in many for x in ranges.sources()]), key=lambda x: not x.rank)
    recipes = tuple(
        tuple((d, tuple((operands.index(x), a, n) for x, a, n in pieces)) for d, pieces in ranges.dims.items())
        for ranges in many
    )
    return signature("splice", tuple([x.type for x in operands]), {"recipes": recipes}), operands


def build(builder: Builder, ranges: Ranges, shape: Sequence[int]) -> Value:
    """The plainest op that gives `ranges`."""
    arrays, fills = ranges.arrays(), ranges.fills()
    if any(not any(x.rank for x, _, _ in pieces) for pieces in ranges.dims.values()):
        return builder.broadcast(fills[0], shape, ())
    x = arrays[0]
    dims = {d: pieces for d, pieces in ranges.dims.items() if list(pieces) != [(x, 0, x.shape[d])]}
    if not dims:
        return x
    if all(len(pieces) == 1 for pieces in dims.values()):
        start = tuple(dims[d][0][1] if d in dims else 0 for d in range(x.rank))
        limit = tuple(a + n for a, n in zip(start, shape, strict=True))
        return builder.op("slice", x, start=start, limit=limit, strides=(1,) * x.rank)
    if len(arrays) == len(fills) == 1:
        low = tuple(_low_padding(dims[d]) if d in dims else 0 for d in range(x.rank))
        high = tuple(n - size - a for n, size, a in zip(shape, x.shape, low, strict=True))
        sources = (x, fills[0])
        if all(
            p == [(sources[i], a, n) for i, a, n in pad_pieces(x.shape[d], low[d], high[d])] for d, p in dims.items()
        ):
            return builder.op("pad", *sources, low=low, high=high, interior=(0,) * x.rank)
    dim, pieces = next(iter(dims.items()))
    if len(dims) == 1 and all(source.rank and count == source.shape[dim] for source, _, count in pieces):
        return builder.concatenate([source for source, _, _ in pieces], dim)
    return builder.add(*splice_of([Ranges(dims)]))[0]


def _low_padding(pieces: Sequence[Piece]) -> int:
    source, start, count = pieces[0]
    return -start if source.rank else count
