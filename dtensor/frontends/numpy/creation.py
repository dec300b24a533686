"""New arrays, and questions about an array's type. Ranges and masks come from iotas, so no device holds them whole."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from dtensor.frontends.numpy.context import active
from dtensor.frontends.numpy.dispatch import data_dependent, implements
from dtensor.frontends.numpy.operands import Tensor, as_shape, axes_of, dtype_of, full, iota, is_traced, lift, specimen
from layouts import Shape
from layouts.types import kind_of


@implements(np.full)
def _full(shape: Any, fill_value: Tensor, dtype: Any = None, order: str = "C", device: Any = None) -> Tensor:
    return full(as_shape(shape), fill_value, dtype)


@implements(np.full_like)
def _full_like(a: Tensor, fill_value: Tensor, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    filled = _full(np.shape(a) if shape is None else shape, fill_value, dtype_of(a) if dtype is None else dtype)
    active().prototypes[filled.value] = lift(a).value
    return filled


def _filled(fill: int, shape: Any, dtype: Any = None, order: str = "C", device: Any = None) -> Tensor:
    return _full(shape, fill, np.dtype(dtype))


def _filled_like(fill: int, a: Tensor, *args: Any, **options: Any) -> Tensor:
    return _full_like(a, fill, *args, **options)


implements(np.zeros, np.empty)(functools.partial(_filled, 0))
implements(np.ones)(functools.partial(_filled, 1))
implements(np.zeros_like, np.empty_like)(functools.partial(_filled_like, 0))
implements(np.ones_like)(functools.partial(_filled_like, 1))


@implements(np.arange)
def _arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    if is_traced([start, stop, step]):
        raise data_dependent("np.arange with traced bounds", "Write start + np.arange(size).")
    start, stop = (0, start) if stop is None else (start, stop)
    exact = np.result_type(np.intp, *map(np.asarray, (start, stop, step)))
    count = max(math.ceil((stop - start) / step), 0)
    first, second = np.array([start, start + step]).astype(exact if dtype is None else dtype)
    if (first, second) == (0, 1):
        return iota([count], 0, first.dtype)
    return lift(iota([count], 0, exact) * (second.astype(exact) - first) + first, first.dtype)


@implements(np.linspace)
def _linspace(start: Tensor, stop: Tensor, num: int = 50, endpoint: bool = True) -> Tensor:
    dtype = np.result_type(specimen(start), specimen(stop), 1.0)
    start, stop = np.broadcast_arrays(lift(start, dtype), lift(stop, dtype))
    steps = iota((num, *start.shape))
    points = lift(steps, dtype) * ((stop - start) / max(num - endpoint, 1)) + start
    return np.where(steps == num - 1, stop, points) if endpoint and num > 1 else points


def offsets_from_diagonal(shape: Shape, rows: int = -2, columns: int = -1) -> Tensor:
    """Column minus row, at each position."""
    rows, columns = axes_of((rows, columns), len(shape))
    return iota(shape, columns) - iota(shape, rows)


@implements(np.eye)
def _eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, order: str = "C", device: Any = None) -> Tensor:
    return lift(offsets_from_diagonal((N, N if M is None else M)) == k, np.dtype(dtype))


@implements(np.tri)
def _tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    return lift(offsets_from_diagonal((N, N if M is None else M)) <= k, np.dtype(dtype))


def _triangle(keeps: np.ufunc, m: Tensor, k: int = 0) -> Tensor:
    return np.where(keeps(offsets_from_diagonal((m.shape * 2)[-2:]), k), m, np.zeros((), m.dtype))


implements(np.identity)(lambda n, dtype=None: _eye(n, dtype=dtype))
implements(np.tril)(functools.partial(_triangle, np.less_equal))
implements(np.triu)(functools.partial(_triangle, np.greater_equal))


@implements(np.meshgrid, aliases=True)
def _meshgrid(*xi: Tensor, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("`indexing` is 'xy' or 'ij'")
    dims = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        np.expand_dims(lift(x) if np.ndim(x) == 1 else lift(x).ravel(), [d for d in range(len(xi)) if d != own])
        for x, own in zip(xi, dims, strict=True)
    ]
    return tuple([x.copy() if copy else x for x in (lines if sparse else np.broadcast_arrays(*lines))])


@implements(np.ix_, aliases=True)
def _ix(*args: Tensor) -> tuple[Tensor, ...]:
    if any(np.ndim(x) != 1 or dtype_of(x).kind not in "iu" for x in args):
        raise ValueError("it takes one-dimensional arrays of integers")
    return _meshgrid(*args, copy=False, sparse=True, indexing="ij")


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: math.prod(a.shape[d] for d in axes_of(axis, a.ndim)))
implements(np.iscomplexobj)(lambda x: kind_of(x.dtype) == "c")
implements(np.isrealobj)(lambda x: kind_of(x.dtype) != "c")
implements(np.result_type)(lambda *given: np.result_type(*[specimen(x) if is_traced(x) else x for x in given]))
