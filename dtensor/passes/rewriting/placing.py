"""Takes a strided box out of a tensor, or puts one in, by ops that keep both sharded."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from dtensor.passes.rewriting.ranges import Ranges, build
from expanders.slicing import padded_size

SMALL_UPDATE = 64
"""An update this many times smaller than its operand is written in place, even if that means gathering it."""

Sizes = Sequence[int]


def fill_of(x: Value) -> Value | None:
    """The scalar that `x` is a broadcast of."""
    return x.op.operands[0] if x.op and x.op.sig.kind == "broadcast_in_dim" and not x.op.operands[0].rank else None


def sliced(builder: Builder, x: Value, cuts: Sequence[tuple[int, int, int]]) -> Value:
    """`x` sliced by a start, a stride and a count for each dimension."""
    start, strides = tuple(a for a, _, _ in cuts), tuple(step for _, step, _ in cuts)
    limit = tuple(a + (n - 1) * step + 1 for a, step, n in cuts)
    return builder.op("slice", x, start=start, limit=limit, strides=strides)


def _positions(builder: Builder, count: int, limit: int) -> Value:
    return builder.iota([count], 0, np.int32 if limit < 2**31 else np.int64)


def counting(builder: Builder, iota: Op, shape: Sizes, first: int, step: int) -> Value:
    """The values of `iota` from `first` on, by `step`, made anew so that no device has to send them."""
    dim, dtype = iota.attrs["dim"], iota.attrs["dtype"]
    if (first, step) == (0, 1):
        return builder.iota(shape, dim, dtype)
    index = _positions(builder, shape[dim], iota.attrs["shape"][dim])
    index = builder.binary("add", index if 1 in (step, shape[dim]) else builder.binary("multiply", index, step), first)
    return builder.broadcast(builder.convert(index, dtype), shape, [dim])


def is_large_update(whole: Sizes, part: Sizes) -> bool:
    """Whether it pays to keep the update sharded along the dimensions that it covers in part."""
    is_thick = any(1 < count < n for count, n in zip(part, whole, strict=True))
    return is_thick and math.prod(part) * SMALL_UPDATE >= math.prod(whole)


def spread_out(builder: Builder, x: Value, fill: Value, low: Sizes, strides: Sizes, shape: Sizes) -> Value:
    """`x` at `low` and `strides` in a tensor of `shape` that holds `fill` elsewhere."""
    interior = tuple(step - 1 for step in strides)
    high = tuple(
        n - padded_size(size, a, 0, holes) for n, size, a, holes in zip(shape, x.shape, low, interior, strict=True)
    )
    return builder.op("pad", x, fill, low=tuple(low), high=high, interior=interior)


def within(builder: Builder, x: Value, other: Value, low: Sizes, counts: Sizes, strides: Sizes) -> Value:
    """`x` inside the box, and `other` outside."""
    for dim, (n, first, count, step) in enumerate(zip(x.shape, low, counts, strides, strict=True)):
        if count < n:
            index = _positions(builder, n, n)
            last = first + (count - 1) * step
            inside = builder.op("and", builder.compare("GE", index, first), builder.compare("LE", index, last))
            if step > 1:
                in_step = builder.compare("EQ", builder.binary("remainder", index, step), first % step)
                inside = builder.op("and", inside, in_step)
            x = builder.select(builder.broadcast(inside, x.shape, [dim]), x, other)
    return x


def overwritten(builder: Builder, x: Value, update: Value, low: Sizes, strides: Sizes) -> Value:
    """`x` with `update` at `low` and `strides`."""
    if fill := fill_of(x):
        return spread_out(builder, update, fill, low, strides, x.shape)
    if fill := fill_of(update):
        return within(builder, builder.broadcast(fill, x.shape, ()), x, low, update.shape, strides)
    dim, *others = (d for d, n in enumerate(update.shape) if n != x.shape[d])
    if others or strides[dim] > 1:
        padded = spread_out(builder, update, builder.constant(0, x.dtype), low, strides, x.shape)
        return within(builder, padded, x, low, update.shape, strides)
    end = low[dim] + update.shape[dim]
    pieces = [(x, 0, low[dim]), (update, 0, update.shape[dim]), (x, end, x.shape[dim] - end)]
    return build(builder, Ranges({dim: [piece for piece in pieces if piece[2]]}), x.shape)
