"""Raises gathers and scatters whose indices are known to slices and pads, so that they send only halos.

JAX writes `x.at[1:-1].set(y)` and `x.at[::2].add(y)` as scatters, and stencils often read `x[(i + 1) % n]`.
These rewrites go first, since they cannot see through a batch dimension once one has been raised.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from dtensor.passes.rewriting.cones import cone
from dtensor.passes.rewriting.idioms import idiom
from dtensor.passes.rewriting.placing import is_large_update, overwritten, sliced, spread_out, within
from dtensor.passes.rewriting.ranges import Ranges, build
from expanders.core.signature import Signature
from expanders.indexing.shared import addressing_of
from expanders.kernels.indexing import Addressing
from expanders.splice import neutral
from layouts import Array, Shape

MAX_INDEX_VALUES = 64  # in the expression that gives an index
MAX_INDICES = 1 << 20
MAX_TAPS = 16  # of a sliding window
MAX_RUNS = 8  # of consecutive indices, in each tap


def _is_cheap(op: Op) -> bool:
    is_plain = op.sig.expander.is_elementwise or op.kind in ("constant", "iota", "reshape", "concatenate", "slice")
    return op.kind == "broadcast_in_dim" or (is_plain and 0 < op.results[0].type.size <= MAX_INDICES)


def _evaluated(x: Value) -> Array | None:
    """The array that `x` holds if it depends on no input, with size 1 where it is a broadcast."""
    values = cone(x, lambda _: False, _is_cheap, MAX_INDEX_VALUES)
    if values is None:
        return None
    arrays: dict[Value, Array] = {}
    with np.errstate(all="ignore"):
        for y in values:
            assert y.op and y.op.sig.expander.kernel
            arrays[y] = np.asarray(y.op.sig.expander.kernel(*[arrays[z] for z in y.op.operands], **y.op.attrs))
    array = arrays[x][tuple(slice(None if stride else 1) for stride in arrays[x].strides)]
    return np.asarray(np.minimum(array, 2**62) if x.dtype == np.uint64 else array, np.int64)


def _columns(indices: Value, addressing: Addressing) -> list[Array] | None:
    """Each part of the index vectors, if all are known."""
    dim, op = addressing.index_vector_dim, indices.op
    if addressing.operand_batch_dims or not indices.type.size:
        return None
    columns: list[Array] = []
    for part in op.operands if op and op.kind == "concatenate" and op.attrs["dim"] == dim else [indices]:
        array = _evaluated(part)
        if array is None:
            return None
        if dim == part.rank:
            return [array]
        columns += [array.take(min(k, array.shape[dim] - 1), dim) for k in range(part.shape[dim])]
    return columns


class _Grid(NamedTuple):
    """The windows as a strided slice of the table."""

    cuts: list[tuple[int, int, int]]  # start, stride and count for each dimension of the table
    origins: list[int]  # the dimension of the table that each dimension of the windows, but those of size 1, runs along


def _grid(columns: list[Array], addressing: Addressing, table: Shape, sizes: Shape, windows: Shape) -> _Grid | None:
    cuts = [(0, 1, n) for n in sizes]
    lookups = [d for d in range(len(windows)) if d not in addressing.window_dims]
    origins = dict(zip(addressing.window_dims, addressing.spanned_dims(len(table)), strict=True))
    for dim, column in zip(addressing.index_map, columns, strict=True):
        first, step, count = int(column.flat[0]), 1, sizes[dim]
        varying = [k for k, n in enumerate(column.shape) if n > 1 and np.diff(column, axis=k).any()]
        if varying:
            steps = np.diff(column, axis=varying[0])
            step, count = int(steps.flat[0]), column.shape[varying[0]]
            if (
                len(varying) > 1
                or sizes[dim] > 1
                or step < 1
                or (steps != step).any()
                or lookups[varying[0]] in origins
            ):
                return None
            origins[lookups[varying[0]]] = dim
        if not 0 <= first <= first + (count - 1) * step < table[dim]:
            return None
        cuts[dim] = (first, step, count)
    if math.prod(count for _, _, count in cuts) != math.prod(windows):
        return None
    return _Grid(cuts, [origins[d] for d, n in enumerate(windows) if n > 1])


def _reordered(builder: Builder, x: Value, order: Sequence[int], shape: Sequence[int]) -> Value:
    """`x` in `shape`, with its dimensions of more than one element put in `order`."""
    return builder.reshape(builder.transpose(builder.reshape(x, [n for n in x.shape if n > 1]), order), shape)


@idiom("gather", first=True)
def gather_as_slices(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    (x, indices), addressing, windows = operands, addressing_of(sig.attrs), sig.results[0].shape
    columns, sizes = _columns(indices, addressing), sig.attrs["slice_sizes"]
    if not columns or not sig.results[0].size:
        return None
    if grid := _grid(columns, addressing, x.shape, sizes, windows):
        order = [sorted(grid.origins).index(dim) for dim in grid.origins]
        return [_reordered(builder, sliced(builder, x, grid.cuts), order, windows)]
    dim, lookups = addressing.index_map[0], addressing.lookup_shape(indices.shape)
    if addressing.index_map != (dim,) or addressing.dropped_dims != (dim,) or sizes != x.type.with_dim(dim, 1).shape:
        return None
    taps = _taps(builder, x, dim, columns[0]) if lookups and columns[0].shape == lookups else None
    if taps is None:
        return None
    # Where each dimension of the taps belongs in the windows.
    places = addressing.order(len(windows))
    spans = places[len(lookups) :]
    current = [*spans[:dim], *places[: len(lookups)], *spans[dim:]]
    return [builder.transpose(taps, map(current.index, range(len(windows))))]


def _taps(builder: Builder, x: Value, dim: int, index: Array) -> Value | None:
    """`np.take(x, index, dim)` as a stack of shifts, if each column of `index` is a few runs of consecutive places."""
    columns = np.clip(index, 0, x.shape[dim] - 1).reshape(len(index), -1).T
    breaks = np.diff(columns) != 1
    if len(columns) > MAX_TAPS or breaks.sum(1).max() >= min(MAX_RUNS, len(index) // 2):
        return None
    before, after, parts = x.shape[:dim], x.shape[dim + 1 :], []
    for column, ends in zip(columns, breaks, strict=True):
        pieces = [(x, int(run[0]), len(run)) for run in np.split(column, np.flatnonzero(ends) + 1)]
        part = build(builder, Ranges({dim: pieces}), (*before, len(index), *after))
        parts.append(builder.reshape(part, (*before, len(index), 1, *after)))
    return builder.reshape(builder.concatenate(parts, dim + 1), (*before, *index.shape, *after))


@idiom("scatter", first=True)
def scatter_as_pad(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    body, addressing = sig.attrs["body"], addressing_of(sig.attrs)
    if len(operands) != 3 or not (body.simple or body.results == (1,)):
        return None
    x, indices, update = operands
    columns = _columns(indices, addressing) if update.type.size else None
    sizes = addressing.window_sizes(x.rank, update.shape)
    grid = _grid(columns, addressing, x.shape, sizes, update.shape) if columns else None
    if not grid:
        return None
    low, strides, shape = zip(*grid.cuts, strict=True)
    if not is_large_update(x.shape, shape):
        return None
    update = _reordered(builder, update, [grid.origins.index(dim) for dim in sorted(grid.origins)], shape)
    if not body.simple:
        return [overwritten(builder, x, update, low, strides)]
    zero = builder.constant(neutral(x.dtype))
    combined = builder.op(body.simple, x, spread_out(builder, update, zero, low, strides, x.shape))
    needs_no_mask = body.simple == "add" and x.dtype.itemsize > 1  # not every narrow float has a zero
    return [combined if needs_no_mask else within(builder, combined, x, low, shape, strides)]
