"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from dtensor.frontends.numpy.dispatch import MASK_REMEDY, data_dependent, implements
from dtensor.frontends.numpy.operands import Tensor, elementwise, floating, lift, promote, specimen
from dtensor.frontends.numpy.reductions import flat_positions
from dtensor.frontends.numpy.tracer import Tracer, is_weak, write_out
from layouts.types import kind_of


@implements(np.where)
def _where(condition: Tensor, *choices: Tensor) -> Tensor:
    if not choices:
        raise data_dependent("np.where with one argument", MASK_REMEDY)
    x, y = choices
    dtype = np.where(True, specimen(x), specimen(y)).dtype
    return elementwise("select", lift(condition, bool), lift(x, dtype), lift(y, dtype))


@implements(np.clip)
def _clip(a: Tensor, a_min: Tensor = None, a_max: Tensor = None, *, min: Tensor = None, max: Tensor = None) -> Tensor:
    a, low, high = lift(a), a_min if min is None else min, a_max if max is None else max
    if a.dtype.kind in "iu":  # NumPy drops a Python bound that no element can reach
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low <= limits.min else _within(low, limits)
        high = None if type(high) is int and high >= limits.max else _within(high, limits)
    if low is None or high is None:
        return np.maximum(a, low) if low is not None else a if high is None else np.minimum(a, high)
    dtype = np.clip(specimen(a), specimen(low), specimen(high)).dtype
    return np.minimum(np.maximum(lift(a, dtype), lift(low, dtype)), lift(high, dtype))


def _within(bound: Tensor, limits: np.iinfo[Any]) -> Tensor:
    """A bound that stands for a Python int, in the array's dtype: it must not wrap."""
    if not (isinstance(bound, Tracer) and bound.weak and bound.dtype.kind == "i"):
        return bound
    return lift(np.clip(lift(bound), limits.min, limits.max), limits.dtype)


@implements(np.select)
def _select(condlist: Sequence[Tensor], choicelist: Sequence[Tensor], default: Tensor = 0) -> Tensor:
    result, *choices = promote(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = _where(condition, choice, result)
    return result


@implements(np.round, np.around)
def _round(a: Tensor, decimals: int = 0) -> Tensor:
    if not decimals or (kind_of(a.dtype) in "iu" and decimals > 0):
        return a if kind_of(a.dtype) in "iu" else np.rint(a)
    scale = 10.0 ** abs(decimals)
    if kind_of(a.dtype) == "c":
        return elementwise("complex", _round(a.real, decimals), _round(a.imag, decimals))
    return lift(np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale, a.dtype)


@implements(np.nan_to_num, aliases=True)
def _nan_to_num(
    x: Tensor, copy: bool = True, nan: Tensor = 0.0, posinf: Tensor = None, neginf: Tensor = None
) -> Tensor:
    x = x.copy() if copy else x
    for part in {"f": [x], "c": [x.real, x.imag]}.get(kind_of(x.dtype), []):
        limits = ml_dtypes.finfo(part.dtype)
        highest, lowest = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        fills = [lift(fill, part.dtype) for fill in (nan, highest, lowest)]
        part[...] = _select([part != part, part == np.inf, part == -np.inf], fills, part)
    return x


@implements(np.isclose)
def _isclose(a: Tensor, b: Tensor, rtol: Tensor = 1e-5, atol: Tensor = 1e-8, equal_nan: bool = False) -> Tensor:
    b = b if is_weak(b) else floating(b)
    close = ((abs(np.subtract(a, b)) <= atol + rtol * abs(b)) & np.isfinite(b)) | np.equal(a, b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.array_equal)
def _array_equal(a1: Tensor, a2: Tensor, equal_nan: bool = False) -> Tensor:
    a1, a2 = lift(a1), lift(a2)
    if a1.shape != a2.shape:
        return False
    return np.all((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2)


@implements(np.isin)
def _isin(element: Tensor, test_elements: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = np.any(lift(element)[..., None] == lift(test_elements).ravel(), -1)
    return ~found if invert else found


@implements(np.angle)
def _angle(z: Tensor, deg: bool = False) -> Tensor:
    radians = np.arctan2(z.imag if kind_of(z.dtype) == "c" else 0, z.real)
    return radians * (180 / np.pi) if deg else radians


@implements(np.sinc)
def _sinc(x: Tensor) -> Tensor:
    phase = np.pi * x
    return _where(phase == 0, 1, np.sin(phase) / phase)


@implements(np.polyval)
def _polyval(p: Tensor, x: Tensor) -> Tensor:
    x = lift(x)
    return functools.reduce(lambda y, coefficient: y * x + coefficient, lift(p), np.zeros_like(x))


@implements(np.copyto)
def _copyto(dst: Tensor, src: Tensor, *, where: Tensor = True) -> None:
    src = lift(src, np.result_type(specimen(dst), specimen(src)) if is_weak(src) else None)
    write_out(dst, src if where is True else _where(where, src, dst))


@implements(np.putmask)
def _putmask(a: Tensor, mask: Tensor, values: Tensor) -> None:
    values = lift(values, a.dtype)
    if values.ndim and values.shape != a.shape:
        values = values.ravel()[flat_positions(a.shape) % values.size]
    write_out(a, _where(lift(mask).reshape(a.shape), values, a))


@implements(np.choose)
def _choose(a: Tensor, choices: Sequence[Tensor], *, mode: str = "raise") -> Tensor:
    *others, last = promote(*choices)
    index = lift(a, np.intp) % len(choices) if mode == "wrap" else lift(a)
    return _select([index <= i for i in range(len(others) + 1)], [*others, last], last)


implements(np.allclose)(lambda *args, **options: np.all(_isclose(*args, **options)))
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)
implements(np.fix)(np.trunc)
