"""Reading and writing by tensors of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor import nn
from dtensor.frontends.numpy.operands import Tensor, along, full, lift
from dtensor.frontends.torch.calls import Unsupported
from dtensor.frontends.torch.rules.pointwise import operand, promoted
from dtensor.frontends.torch.rules.table import dim_of, lowers, wide
from layouts import TensorType
from layouts.shards import identity
from layouts.types import kind_of

_COMBINERS = {
    "sum": np.add, "add": np.add, "mean": np.add, "prod": np.multiply, "multiply": np.multiply, "amax": np.maximum,
    "amin": np.minimum,
}  # fmt: skip

lowers("embedding")(lambda out, table, ids, *_: nn.embedding(table, ids))
lowers("index_select")(lambda out, x, dim, index: np.take(np.atleast_1d(x), index, dim).reshape(out.shape))
lowers("one_hot")(lambda out, x, count: nn.one_hot(x, out.shape[-1], out.dtype))


@lowers("embedding_dense_backward")
def _embedding_backward(out: TensorType, rows: Tensor, ids: Tensor, count: int, padding: int, by_use: bool) -> Tensor:
    if by_use:
        return NotImplemented
    return nn.segment_sum(wide(rows, out.dtype), np.where(ids == padding, -1, ids) if padding >= 0 else ids, count)


def _key(indices: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


lowers("index _unsafe_index")(lambda out, x, indices: x[_key(indices)])


@lowers("index_put _unsafe_index_put _index_put_impl")
def _index_put(out: TensorType, x: Tensor, indices: Sequence[Tensor], values: Tensor, add: bool, *_: Any) -> Tensor:
    if any(index is not None and index.dtype in (bool, np.uint8) for index in indices):
        return NotImplemented
    return _combined(x, _key(indices), lift(values, out.dtype), "sum" if add else None)


def _corner(shape: Sequence[int], whole: int = -1) -> tuple[slice, ...]:
    """An index may be smaller than its tensor in every dimension."""
    return tuple(slice(None if d == whole else n) for d, n in enumerate(shape))


def _positions(index: Tensor, dim: int) -> tuple[Tensor, ...]:
    """`index` along `dim`, and each element's own place along the others."""
    grid = np.indices([1 if d == dim else n for d, n in enumerate(index.shape)], sparse=True)
    return (*grid[:dim], index, *grid[dim + 1 :])


@lowers("gather")
def _gather(out: TensorType, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    x, index, dim = np.atleast_1d(x), np.atleast_1d(index), dim_of(dim, x)
    return x[_corner(index.shape, dim)][_positions(index, dim)].reshape(out.shape)


@lowers("scatter scatter_reduce")
def _scatter(
    out: TensorType,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    index, source = np.atleast_1d(index), operand(source, out.dtype)
    key = _positions(index, dim_of(dim, x))
    source = source[_corner(index.shape)] if source.ndim else source
    return _combined(np.atleast_1d(x), key, source, reduce, include_self).reshape(out.shape)


def _combined(x: Tensor, key: Any, source: Tensor, reduce: str | None, include_self: bool = True) -> Tensor:
    x = x.copy()
    if reduce is None:
        x[key] = source
        return x
    ufunc = _COMBINERS[reduce]
    if not include_self:
        x[key] = identity(reduce[1:], x.dtype) if ufunc.identity is None else ufunc.identity
    ufunc.at(x, key, source)
    if reduce != "mean":
        return x
    counts = _combined(full(x.shape, 1, x.dtype), key, lift(1, x.dtype), "sum", include_self)
    return x / counts if kind_of(x.dtype) in "fc" else x // counts


lowers("scatter_add")(lambda out, x, dim, index, source: _scatter(out, x, dim, index, source, "sum"))
lowers("index_copy")(lambda out, x, dim, index, source: _combined(x, along(dim, index), source, None))


@lowers("index_reduce")
def _index_reduce(out: TensorType, x: Tensor, dim: int, index: Tensor, *rest: Any, include_self: bool = True) -> Tensor:
    source, reduce = rest
    return _combined(x, along(dim, index), source, reduce, include_self)


@lowers("index_add")
def _index_add(out: TensorType, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return _combined(x, along(dim, index), source if alpha == 1 else source * operand(alpha, x.dtype), "sum")


@lowers("masked_scatter")
def _masked_scatter(out: TensorType, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = np.broadcast_to(mask, out.shape)
    return np.where(mask, source.ravel()[np.cumsum(mask) - 1].reshape(out.shape), x) if source.size else x


@lowers("masked_scatter_backward")
def _masked_scatter_backward(out: TensorType, g: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    mask = np.broadcast_to(mask, g.shape).ravel()
    return nn.segment_sum(g.ravel(), np.where(mask, np.cumsum(mask) - 1, -1), out.size).reshape(shape)


@lowers("searchsorted.Tensor")
def _searchsorted(out: TensorType, table: Tensor, x: Tensor, right: bool = False, **options: Any) -> Tensor:
    if table.ndim > 1 or options.get("sorter") is not None:
        raise Unsupported("with a sorter, or with several tables")
    return np.searchsorted(*promoted(table, x), "right" if right or options.get("side") == "right" else "left")


lowers("bucketize.Tensor")(lambda out, x, table, **options: _searchsorted(out, table, x, **options))


@lowers("histc")
def _histc(out: TensorType, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high:
        raise Unsupported("with no range")
    place = np.minimum(lift((x - low) * bins / (high - low), np.int32), bins - 1)
    return nn.segment_sum(full(x.shape, 1, np.int32), np.where((x >= low) & (x <= high), place, -1), bins)
