"""Computes stencils in the blocks of their grid.

A grid's interior, or the grid with a border, has blocks that drift from the grid's own, so data would move once
to get there and again to come back. Shifts of the whole grid need only their halos.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from dtensor.passes.rewriting.cones import cone, remade
from dtensor.passes.rewriting.idioms import idiom, splat
from dtensor.passes.rewriting.placing import fill_of, within
from dtensor.passes.rewriting.ranges import KINDS, Ranges, build, joined, ranges_of, ranges_of_op
from expanders.core.signature import Signature
from layouts import Shape

MAX_STENCIL_VALUES = 256

Shift = tuple[Value, Shape]  # a value, and how far it moves along each dimension, with zeros coming in


def _same_op(builder: Builder, op: Op, operands: list[Value]) -> Value:
    return builder.op(op.kind, *operands, **op.attrs)


@idiom("pad", "concatenate", "splice")
def widen_interior(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """An elementwise function of slices of a grid, put back in the grid, is computed on shifts of it and masked."""
    shape = sig.results[0].shape
    for x in operands:
        if not (x.rank and x.op and x.op.sig.expander.is_elementwise):
            continue
        is_interior = all(3 * n <= 4 * inner <= 4 * n for inner, n in zip(x.shape, shape, strict=True))
        if is_interior and (ranges := ranges_of_op(sig, operands)) and (low := _place_of(x, ranges)):
            wide = _widened(builder, x, low, shape)
            if wide is not None:
                fill = ranges.fills()[0] if ranges.fills() else builder.constant(0, x.dtype)
                border = {d: joined((fill if s is x else s, a, n) for s, a, n in p) for d, p in ranges.dims.items()}
                rest = build(builder, Ranges(border), shape) if ranges.arrays() != [x] else fill
                return [within(builder, wide, rest, low, x.shape, (1,) * x.rank)]
    return None


def _place_of(x: Value, ranges: Ranges) -> list[int] | None:
    """Where `x` starts in the result, if that holds it once, whole, with something beside it."""
    low = [0] * x.rank
    for dim, pieces in ranges.dims.items():
        if len(pieces) == 1 or [piece for piece in pieces if piece[0] is x] != [(x, 0, x.shape[dim])]:
            return None
        low[dim] = sum([count for _, _, count in pieces[: pieces.index((x, 0, x.shape[dim]))]])
    return low if len(ranges.fills()) < 2 else None


def _widened(builder: Builder, x: Value, low: list[int], shape: Sequence[int]) -> Value | None:
    """`x` at `low` in `shape`, with junk around it, if it comes from nothing but slices of grids of that size."""

    def is_leaf(y: Value) -> bool:
        if not (y.op and y.op.kind == "slice" and ranges_of(y)):
            return not y.rank
        return all(n in (grid, inner) for n, grid, inner in zip(shape, y.op.operands[0].shape, x.shape, strict=True))

    def shifted(y: Value) -> Value:
        if not (y.rank and y.op):
            return y
        (grid,), lows = y.op.operands, tuple(a - b for a, b in zip(low, y.op.attrs["start"], strict=True))
        highs = tuple(n - size - a for n, size, a in zip(shape, grid.shape, lows, strict=True))
        return builder.op("pad", grid, builder.constant(0, y.dtype), low=lows, high=highs, interior=(0,) * y.rank)

    values = cone(x, is_leaf, lambda op: op.sig.expander.is_elementwise, MAX_STENCIL_VALUES)
    return remade(values, is_leaf, shifted, lambda op, operands: _same_op(builder, op, operands)) if values else None


def _is_term(x: Value) -> bool:
    return bool(x.op and x.op.kind in ("pad", "splice") and ranges_of(x))


def _sum_of_pads(x: Value) -> list[Value] | None:
    is_sum = x.op and x.op.sig.kind == "add"
    return cone(x, _is_term, lambda op: op.kind == "add", MAX_STENCIL_VALUES) if is_sum else None


def _hands_on_slices(x: Value) -> bool:
    """Whether a slice of `x` is rewritten in turn, which along a chain of sums would have no end."""
    return bool(
        x.op and (x.op.kind in KINDS or (x.op.kind == "broadcast_in_dim" and not fill_of(x)) or _sum_of_pads(x))
    )


@idiom("slice")
def slice_each_term(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """A slice of a sum of pads, which is the gradient of a padded stencil, is a sum of shifts."""

    def sliced(y: Value) -> Value:
        return builder.add(sig, [y])[0]

    values = _sum_of_pads(operands[0]) or []
    pads = list(filter(_is_term, values))
    if not pads or any(_hands_on_slices(y) for pad in pads if pad.op for y in pad.op.operands):
        return None
    if len(values) == 2 * len(pads) - 1:  # no term is added twice
        return [_sum_of_shifts(builder, [_as_shift(sliced(pad)) for pad in pads], 0)]
    return [remade(values, _is_term, sliced, lambda op, parts: _same_op(builder, op, parts))]


def _as_shift(x: Value) -> Shift:
    op = x.op
    if op and op.kind == "pad" and op.operands[0].type is x.type and ranges_of(x) and splat(op.operands[1]) == 0:
        return op.operands[0], op.attrs["low"]
    return x, (0,) * x.rank


def _sum_of_shifts(builder: Builder, terms: list[Shift], dim: int) -> Value:
    """By Horner's rule: a running sum moves from the farthest shift inwards, so each halo row travels once."""
    add = functools.partial(builder.op, "add")
    if dim == terms[0][0].rank:
        return functools.reduce(add, [x for x, _ in terms])
    distances = sorted({shift[dim] for _, shift in terms}, key=abs, reverse=True)
    sums = {k: _sum_of_shifts(builder, [term for term in terms if term[1][dim] == k], dim + 1) for k in distances}
    for side in ([k for k in distances if k > 0], [k for k in distances if k < 0]):
        for far, near in itertools.pairwise([*side, 0]):
            moved = builder.pad_dim(sums[far], dim, far - near, near - far)
            sums[near] = add(sums[near], moved) if near in sums else moved
    return sums[0]
