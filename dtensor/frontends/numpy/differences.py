"""Finite differences, integration and one-dimensional convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

from dtensor.frontends.numpy.dispatch import implements
from dtensor.frontends.numpy.operands import Axis, Tensor, along, axes_of, emit, inexact, lift, promote


def _part(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return x[along(axis, slice(start, stop))]


@implements(np.diff, aliases=True)
def _diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Tensor = None, append: Tensor = None) -> Tensor:
    a = lift(a)
    (dim,) = axes_of(axis, a.ndim)
    if n < 0:
        raise ValueError("the order must not be negative")
    if not n:
        return a
    parts = [lift(x) for x in (prepend, a, append) if x is not None]
    edge = a.type.with_dim(dim, 1).shape
    a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], dim)
    for _ in range(n):
        a = (np.not_equal if a.dtype.kind == "b" else np.subtract)(_part(a, dim, 1, None), _part(a, dim, None, -1))
    return a


@implements(np.gradient)
def _gradient(f: Tensor, *varargs: Tensor, axis: Axis = None, edge_order: int = 1) -> Any:
    f = inexact(f)
    dims = axes_of(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(dims)
    if len(spacings) != len(dims) or edge_order not in (1, 2) or any(f.shape[d] <= edge_order for d in dims):
        raise ValueError("it needs a spacing and more than edge_order elements for each axis, and an order of 1 or 2")
    slopes = tuple(_slope(f, dim, spacing, edge_order) for dim, spacing in zip(dims, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(f: Tensor, dim: int, spacing: Tensor, edge_order: int) -> Tensor:
    """The slope of the parabola through each three neighbours; at the ends, of the nearest line or parabola."""
    uneven = np.ndim(spacing) > 0
    gaps = np.diff(inexact(spacing))[(..., *[None] * (f.ndim - dim - 1))] if uneven else spacing

    def difference(start: int | None, stop: int | None, order: int) -> Tensor:
        """Newton's divided differences of the elements from `start` to `stop`."""
        widths = gaps[start : None if stop is None else stop - 1] if uneven else gaps
        first = _diff(_part(f, dim, start, stop), axis=dim) / widths
        return first if order == 1 else _diff(first, axis=dim) / (widths[1:] + widths[:-1] if uneven else 2 * widths)

    size = f.shape[dim]
    head, tail = difference(0, 2, 1), difference(size - 2, size, 1)
    if edge_order == 2:
        head = head - difference(0, 3, 2) * (gaps[0] if uneven else gaps)
        tail = tail + difference(size - 3, size, 2) * (gaps[-1] if uneven else gaps)
    if uneven:
        inner = difference(0, size - 1, 1) + difference(0, size, 2) * gaps[:-1]
    else:
        inner = (_part(f, dim, 2, None) - _part(f, dim, None, -2)) / (2 * gaps)
    return np.concatenate([head, inner, tail], dim, dtype=f.dtype)


@implements(np.trapezoid)
def _trapezoid(y: Tensor, x: Tensor = None, dx: Tensor = 1.0, axis: int = -1) -> Tensor:
    y = lift(y)
    (dim,) = axes_of(axis, y.ndim)
    if x is not None:
        dx = _diff(x)[(..., *[None] * (y.ndim - dim - 1))] if np.ndim(x) == 1 else _diff(x, axis=axis)
    return (dx * (_part(y, dim, 1, None) + _part(y, dim, None, -1)) / 2.0).sum(dim)


def _slide(signal: Tensor, kernel: Tensor, mode: str, mirrored: bool = False) -> Tensor:
    """Dot products of `kernel` with each window of the longer `signal`."""
    width = kernel.size
    paddings = {"valid": (0, 0), "same": (width // 2, (width - 1) // 2), "full": (width - 1, width - 1)}
    if mode not in paddings or signal.ndim != 1 or kernel.ndim != 1 or not width:
        raise ValueError("it takes two one-dimensional arrays with elements, and the mode 'full', 'same' or 'valid'")
    numbers = dict.fromkeys(["x_dims", "w_dims", "out_dims"], (0, 1, 2))
    steps = dict.fromkeys(["strides", "x_dilation", "w_dilation"], (1,))
    padding = paddings[mode][:: -1 if mirrored else 1]
    return emit(
        "convolution",
        signal[None, None],
        kernel[None, None],
        **numbers,
        **steps,
        padding=(padding,),
        reverse=(False,),
        feature_groups=1,
        batch_groups=1,
        dtype=signal.dtype,
    ).reshape(-1)


@implements(np.convolve)
def _convolve(a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    signal, kernel = sorted(map(np.atleast_1d, promote(lift(a), lift(v))), key=lambda x: -x.size)
    return _slide(signal, kernel[::-1], mode)


@implements(np.correlate)
def _correlate(a: Tensor, v: Tensor, mode: str = "valid") -> Tensor:
    a, v = promote(lift(a), lift(v))
    v = v.conj()
    return _slide(a, v, mode) if a.size >= v.size else _slide(v[::-1], a[::-1], mode, mirrored=True)
