"""Raises `x[arange(n), i]` to a gather or scatter with a batch dimension, which then never communicates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from dtensor.passes.rewriting.idioms import idiom, splat
from expanders.core.signature import Signature
from expanders.indexing.shared import addressing_of, with_addressing
from layouts.shards import identity
from layouts.types import kind_of


def _unwrapped(op: Op) -> Value | None:
    """`i`, if `op` is `where(i < 0, anything, i)`: how a negative index is made to count from the end."""
    test, index = op.operands[0].op, op.operands[2]
    if test and test.kind == "compare" and test.attrs["direction"] == "LT" and test.operands[0] is index:
        return index if splat(test.operands[1]) == 0 else None
    return None


def counts_along(x: Value, dim: int) -> bool:
    """Whether each element of `x` is known to be its own position along `dim`."""
    size = x.shape[dim]
    while (op := x.op) and kind_of(x.dtype) in "iu" and 0 < size <= int(identity("min", x.dtype)) + 1:
        if op.kind == "iota":
            return bool(op.attrs["dim"] == dim)
        if op.kind == "constant":
            return bool((op.attrs["value"].array == np.indices(x.shape, sparse=True)[dim]).all())
        source = _unwrapped(op) if op.kind == "select" else next(iter(op.operands), None)
        if source is None or size not in source.shape:
            return False
        if op.kind == "broadcast_in_dim" and dim in op.attrs["dims"]:
            dim = op.attrs["dims"].index(dim)
        elif op.kind == "reshape" and source.type.size == size:
            dim = source.shape.index(size)
        elif op.kind not in ("select", "convert"):
            return False
        if source.shape[dim] != size:
            return False
        x = source
    return False


def _parts(builder: Builder, indices: Value, dim: int) -> Sequence[Value]:
    """The columns of index vectors that were put together in plain sight."""
    op, count = indices.op, (*indices.shape, 1)[dim]
    if op and op.kind == "concatenate" and op.attrs["dim"] == dim and all(x.shape[dim] == 1 for x in op.operands):
        return op.operands
    if op and op.kind == "constant" and count > 1:
        return [builder.constant(column) for column in np.split(op.attrs["value"].array, count, dim)]
    return ()


@idiom("gather", "scatter")
def raise_batch_dim(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    at, old = len(operands) // 2, addressing_of(sig.attrs)
    table, indices = operands[0].shape, operands[at]
    parts = _parts(builder, indices, old.index_vector_dim)
    if len(parts) < 2:
        return None
    free = [d for d in range(indices.rank) if d not in (*old.indices_batch_dims, old.index_vector_dim)]
    for part, dim in zip(parts, old.index_map, strict=True):
        paired = next((d for d in free if indices.shape[d] == table[dim] and counts_along(part, d)), None)
        if paired is None or dim not in old.dropped_dims:
            continue
        batch = sorted(zip((*old.operand_batch_dims, dim), (*old.indices_batch_dims, paired), strict=True))
        new = old._replace(
            dropped_dims=tuple(d for d in old.dropped_dims if d != dim),
            operand_batch_dims=tuple(d for d, _ in batch),
            indices_batch_dims=tuple(d for _, d in batch),
            index_map=tuple(d for d in old.index_map if d != dim),
        )
        rest = [x for x, d in zip(parts, old.index_map, strict=True) if d != dim]
        indices = builder.concatenate(rest, old.index_vector_dim)
        return builder.ops(sig.kind, *operands[:at], indices, *operands[at + 1 :], **with_addressing(sig.attrs, new))
    return None
