"""New tensors, random ones among them."""

from __future__ import annotations

from typing import Any

import numpy as np

from dtensor import nn, random
from dtensor.frontends.numpy.operands import Tensor, full, iota, lift
from dtensor.frontends.torch.rules.pointwise import operand
from dtensor.frontends.torch.rules.table import lowers
from expanders.contraction import accumulator
from layouts import TensorType
from layouts.types import kind_of


def _filled(out: TensorType, fill: Tensor) -> Tensor:
    return full(out.shape, operand(fill, out.dtype), out.dtype)


_ZEROS = "zeros zeros_like new_zeros zero empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
lowers(f"{_ZEROS} _efficientzerotensor")(lambda out, *_: _filled(out, 0))
lowers("ones ones_like new_ones")(lambda out, *_: _filled(out, 1))
lowers("full full_like new_full fill scalar_tensor")(lambda out, *args: _filled(out, args[-1]))


@lowers("arange")
def _arange(out: TensorType, *bounds: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if (start, step) == (0, 1) and kind_of(out.dtype) != "f":
        return iota(out.shape, 0, out.dtype)
    exact = np.float64 if kind_of(out.dtype) == "f" else np.int64
    return lift(iota(out.shape), exact) * exact(step) + exact(start)


lowers("prims.iota")(lambda out, length, start, step, requires_grad: _arange(out, start, None, step))


@lowers("rand rand_like", is_random=True)
def _rand(out: TensorType, key: Tensor, *_: Any, generator: None = None) -> Tensor:
    return random.uniform(key, out.shape, out.dtype)


@lowers("uniform", is_random=True)
def _uniform(out: TensorType, key: Tensor, x: Tensor, low: float, high: float, generator: None = None) -> Tensor:
    return random.uniform(key, out.shape, out.dtype, low, high)


@lowers("randn randn_like", is_random=True)
def _randn(out: TensorType, key: Tensor, *_: Any, generator: None = None) -> Tensor:
    return random.normal(key, out.shape, accumulator(out.dtype))


@lowers("normal", is_random=True)
def _normal(out: TensorType, key: Tensor, mean: Tensor, std: Tensor, *_: Any, generator: None = None) -> Tensor:
    return _randn(out, key) * std + mean


lowers("normal_functional", is_random=True)(lambda out, key, x, *args, **kwargs: _normal(out, key, *args, **kwargs))


@lowers("randint", is_random=True)
def _randint(out: TensorType, key: Tensor, *bounds_and_size: Any, generator: None = None) -> Tensor:
    low, high = (0, *bounds_and_size)[-3:-1]
    return random.randint(key, out.shape, low, high, np.int64)


@lowers("randint_like.default randint_like.low_dtype", is_random=True)
def _randint_like(out: TensorType, key: Tensor, x: Tensor, *bounds: int) -> Tensor:
    return _randint(out, key, *bounds, out.shape)


@lowers("randperm", is_random=True)
def _randperm(out: TensorType, key: Tensor, count: int, generator: None = None) -> Tensor:
    return np.argsort(random.bits(key, out.shape, np.uint64))


@lowers("bernoulli", is_random=True)
def _bernoulli(out: TensorType, key: Tensor, x: Tensor, p: Tensor = None, generator: None = None) -> Tensor:
    return random.bernoulli(key, lift(x if p is None else p, np.float32), out.shape)


@lowers("native_dropout", is_random=True)
def _native_dropout(out: Any, key: Tensor, x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    rate = 0 if train is False else rate
    return nn.dropout(x, rate, key), random.bernoulli(key, 1 - rate, x.shape)


lowers("dropout")(lambda out, x, rate, train: NotImplemented if train and rate else x)
