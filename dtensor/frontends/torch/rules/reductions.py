"""Reductions, running totals and orders."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtensor import nn
from dtensor.frontends.numpy.operands import Tensor, along, full, iota, lift
from dtensor.frontends.torch.rules.table import dim_of, lowers, wide
from layouts import Shape, TensorType
from layouts.types import kind_of

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> Shape:
    """No dimensions means all of them."""
    given = [dims] if isinstance(dims, int) else dims
    return tuple(d % x.ndim for d in given) if given and x.ndim else tuple(range(x.ndim))


def _reduce(ufunc: np.ufunc, out: TensorType, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ufunc.reduce(lift(x, out.dtype), _axes(x, dims), out.dtype, keepdims=keepdim)


for _names, _ufunc in {
    "sum prims.sum": np.add,
    "prod": np.multiply,
    "amax max.default": np.maximum,
    "amin min.default": np.minimum,
}.items():
    lowers(_names)(functools.partial(_reduce, _ufunc))


def _logical(ufunc: np.ufunc, out: TensorType, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ufunc.reduce(lift(x, bool), () if dims == [] else _axes(x, dims), keepdims=keepdim)


lowers("any")(functools.partial(_logical, np.logical_or))
lowers("all")(functools.partial(_logical, np.logical_and))


@lowers("mean")
def _mean(out: TensorType, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return np.mean(wide(x, out.dtype), _axes(x, dims), keepdims=keepdim)


@lowers("var.correction prims.var")
def _variance(out: TensorType, x: Tensor, dims: Dims, correction: float | None = None, keepdim: bool = False) -> Tensor:
    x, axes = wide(x, x.dtype), _axes(x, dims)
    freedom = math.prod(x.shape[d] for d in axes) - (1 if correction is None else correction)
    return np.sum(np.square(abs(x - x.mean(axes, keepdims=True))), axes, keepdims=keepdim) / max(freedom, 0)


@lowers("var_mean.correction")
def _variance_and_mean(out: Any, x: Tensor, dims: Dims, keepdim: bool = False, **options: Any) -> Sequence[Tensor]:
    return _variance(out[0], x, dims, keepdim=keepdim, **options), _mean(out[1], x, dims, keepdim)


lowers("logsumexp")(lambda out, x, dims, keepdim: nn.logsumexp(wide(x, out.dtype), _axes(x, dims), keepdim))


def _position(search: Callable[..., Tensor], out: Any, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return search(x, dim, keepdims=keepdim) if x.ndim else 0


def _extreme(ufunc: np.ufunc, search: Callable[..., Tensor], out: Any, *args: Any) -> tuple[Tensor, Tensor]:
    return _reduce(ufunc, out[0], *args), _position(search, out, *args)


lowers("argmax")(functools.partial(_position, np.argmax))
lowers("argmin")(functools.partial(_position, np.argmin))
lowers("max.dim")(functools.partial(_extreme, np.maximum, np.argmax))
lowers("min.dim")(functools.partial(_extreme, np.minimum, np.argmin))


def _running(ufunc: np.ufunc, out: TensorType, x: Tensor, dim: int) -> Tensor:
    return ufunc.accumulate(lift(x, out.dtype), dim, out.dtype) if x.ndim else x


def _running_extreme(ufunc: np.ufunc, out: Any, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The latest index wins a tie."""
    if not x.ndim:
        return x, 0
    best, dim = _running(ufunc, out[0], x, dim), dim_of(dim, x)
    return best, np.maximum.accumulate(np.where((x == best) | (x != x), iota(x.shape, dim), 0), dim)


lowers("cumsum")(functools.partial(_running, np.add))
lowers("cumprod")(functools.partial(_running, np.multiply))
lowers("logcumsumexp")(functools.partial(_running, np.logaddexp))
lowers("cummax")(functools.partial(_running_extreme, np.maximum))
lowers("cummin")(functools.partial(_running_extreme, np.minimum))


@lowers("sort")
def _sort(out: Any, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Sequence[Tensor]:
    if not x.ndim:
        return x, 0
    if not descending:
        return np.sort(x, dim), np.argsort(x, dim)
    if kind_of(x.dtype) != "f":
        return ~np.sort(~x, dim), np.argsort(~x, dim)
    # Negated, NaN would come last, and PyTorch puts it first.
    order = np.lexsort((-x, x == x), dim)
    return np.take_along_axis(x, order, dim), order


@lowers("topk")
def _topk(out: Any, x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> Sequence[Tensor]:
    if not x.ndim:
        return x, 0
    if largest:
        # A NaN is largest whatever its sign, and 0/0 gives a negative one.
        return list(nn.top_k(np.where(x != x, lift(np.nan, x.dtype), x) if kind_of(x.dtype) == "f" else x, k, dim))
    return [result[along(dim, slice(k))] for result in _sort(out, x, dim)]


@lowers("kthvalue")
def _kth_smallest(out: Any, x: Tensor, k: int, dim: int, keepdim: bool) -> Sequence[Tensor]:
    return [result[along(dim, slice(k - 1, k) if keepdim else k - 1)] for result in _sort(out, x, dim)]


@lowers("_cdist_forward")
def _distances(out: TensorType, x: Tensor, y: Tensor, p: float, mode: int | None = None) -> Tensor:
    return np.linalg.norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


@lowers("_cdist_backward")
def _distances_backward(out: TensorType, g: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Tensor:
    gaps = x[..., :, None, :] - y[..., None, :, :]
    if p == 0:
        return full(out.shape, 0, out.dtype)
    slopes = np.sign(gaps) * (abs(gaps) / distances[..., None]) ** (p - 1)
    return np.sum(np.where(gaps == 0, 0, slopes * g[..., None]), -2)
