"""Random numbers that depend only on a key and each element's global position.

Every layout gives the same bits, and each device makes only its shard. The generator is Threefry-2x32, used as
jax.random uses it, so the same key gives the same numbers there. A key is an array of two uint32.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from dtensor.frontends.numpy import staged
from dtensor.frontends.numpy.context import active
from dtensor.frontends.numpy.operands import Tensor, as_shape, as_value, axes_of, elementwise, floating, is_traced, lift
from dtensor.frontends.numpy.reductions import flat_positions
from dtensor.frontends.numpy.tracer import Tracer, is_weak
from expanders.random import threefry
from layouts import Shape
from layouts.types import as_dtype, kind_of

__all__ = ["bernoulli", "bits", "categorical", "fold_in", "gumbel", "key", "normal", "randint", "split", "uniform"]


def _threefry(key: Tensor, high: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    key = lift(key)
    if key.shape != (2,) or key.dtype != np.uint32:
        raise ValueError(f"a key is uint32[2], from dt.random.key or split, not {key.type}")
    x, y = threefry(active(), [as_value(word) for word in key], [as_value(word, np.uint32) for word in (high, low)])
    return Tracer(x), Tracer(y)


def _words(key: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Two random words at each position."""
    if math.prod(shape) < 2**32:
        return _threefry(key, 0, flat_positions(shape, np.uint32))
    positions = flat_positions(shape, np.uint64)
    return _threefry(key, lift(positions >> 32, np.uint32), lift(positions, np.uint32))


@staged
def key(seed: Tensor) -> Tensor:
    """The key for a whole number."""
    seed = lift(seed)
    if seed.ndim or seed.dtype.kind not in "iu":
        raise ValueError("the seed must be one whole number")
    return np.stack([lift(seed >> 32 if seed.itemsize > 4 else 0, np.uint32), lift(seed, np.uint32)])


@staged
def split(key: Tensor, count: Any = 2) -> Tensor:
    """`count` independent keys, stacked."""
    return np.stack(_words(key, as_shape(count)), -1)


@staged
def fold_in(key: Tensor, data: Tensor) -> Tensor:
    """The key that follows from `key` and a 32-bit number, such as a step or a layer."""
    if np.ndim(data):
        raise ValueError("the data must be one whole number")
    return np.stack(_threefry(key, 0, lift(data, np.uint32)))


@staged
def bits(key: Tensor, shape: Any = (), dtype: Any = np.uint32) -> Tensor:
    """Unsigned integers, uniform over all their values."""
    dtype = _require_kind(dtype, "u", "an unsigned")
    high, low = _words(key, as_shape(shape))
    return (lift(high, dtype) << 32) | lift(low, dtype) if dtype.itemsize == 8 else lift(high ^ low, dtype)


@staged
def uniform(key: Tensor, shape: Any = (), dtype: Any = np.float32, low: Tensor = 0.0, high: Tensor = 1.0) -> Tensor:
    """Uniform over [low, high)."""
    dtype = _require_kind(dtype, "f", "a floating-point")
    precision, unsigned = ml_dtypes.finfo(dtype).nmant, np.dtype(f"u{dtype.itemsize}")
    drawn = bits(key, shape, unsigned if precision >= 8 else np.uint8)
    mantissa = lift(drawn >> (8 * drawn.itemsize - precision), unsigned)
    unit = (mantissa | np.ones((), dtype).view(unsigned)).view(dtype) - lift(1, dtype)
    if not is_traced([low, high]) and np.ndim(low) == np.ndim(high) == 0 and (low, high) == (0, 1):
        return unit
    low, high = lift(low, dtype), lift(high, dtype)
    return np.maximum(low, unit * (high - low) + low)


@staged
def normal(key: Tensor, shape: Any = (), dtype: Any = np.float32) -> Tensor:
    """Standard normal."""
    dtype = _require_kind(dtype, "f", "a floating-point")
    above_minus_one = np.nextafter(dtype.type(-1), dtype.type(0))
    return elementwise("erf_inv", uniform(key, shape, dtype, above_minus_one, 1)) * lift(math.sqrt(2), dtype)


@staged
def bernoulli(key: Tensor, p: Tensor = 0.5, shape: Any = None) -> Tensor:
    """True with probability `p`, drawn in its dtype, or for a number in float32. The shape is its own unless given."""
    p = lift(p, np.float32) if is_weak(p) else floating(p)
    return uniform(key, p.shape if shape is None else shape, p.dtype) < p


@staged
def randint(key: Tensor, shape: Any, low: Tensor, high: Tensor, dtype: Any = np.int32) -> Tensor:
    """Whole numbers, uniform over [low, high)."""
    dtype = _require_kind(dtype, "iu", "an integer")
    limits, unsigned = np.iinfo(dtype), np.dtype(f"u{max(dtype.itemsize, 4)}")
    if not is_traced([low, high]) and not np.all((limits.min <= low) & (low < high) & (high - 1 <= limits.max)):
        raise ValueError(f"[{low}, {high}) is empty, or does not fit {dtype}")
    low, last = lift(low, dtype), lift(high - 1, dtype)
    span = lift(np.maximum(last, low), unsigned) - lift(low, unsigned) + 1  # 0 stands for the whole range
    # Two words make the bias negligible: this is (first * 2**bits + second) % span, for spans that do not overflow.
    first, second = (bits(own, shape, unsigned) for own in split(key))
    carry = np.square(2 ** (4 * unsigned.itemsize) % span) % span
    offset = np.where(span == 0, second, (first % span * carry + second % span) % span)
    return low + lift(offset, dtype)


@staged
def gumbel(key: Tensor, shape: Any = (), dtype: Any = np.float32) -> Tensor:
    """Standard Gumbel."""
    dtype = _require_kind(dtype, "f", "a floating-point")
    return -np.log(-np.log(uniform(key, shape, dtype, ml_dtypes.finfo(dtype).tiny, 1)))


@staged
def categorical(key: Tensor, logits: Tensor, axis: int = -1) -> Tensor:
    """An index along `axis`, drawn with the probabilities softmax(logits)."""
    logits = floating(logits)
    (dim,) = axes_of(axis, logits.ndim)
    return np.argmax(gumbel(key, logits.shape, logits.dtype) + logits, dim)


def _require_kind(dtype: Any, kinds: str, description: str) -> Any:
    if kind_of(as_dtype(dtype)) not in kinds:
        raise ValueError(f"{as_dtype(dtype)} is not {description} dtype")
    return as_dtype(dtype)
