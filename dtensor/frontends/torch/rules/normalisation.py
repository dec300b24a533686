"""Softmax and normalisation layers. They reduce in place: PyTorch's decompositions flatten sharded dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtensor import nn
from dtensor.frontends.numpy.operands import Tensor, elementwise, full, lift
from dtensor.frontends.torch.rules.table import lowers, wide
from layouts import Shape, TensorType


def _softmax(function: Callable[..., Tensor], out: TensorType, x: Tensor, dim: int, _: Any) -> Tensor:
    """A `dtype` argument rounds the scores first."""
    return function(wide(lift(x, out.dtype), out.dtype), dim if x.ndim else None) if x.size else x


def safe_softmax(x: Tensor, dim: int) -> Tensor:
    """Zeros, and not NaN, where every score is minus infinity."""
    peak = x.max(dim, keepdims=True)
    is_empty = peak == -np.inf
    weights = np.exp(x - np.where(is_empty, 0, peak))
    return weights / np.where(is_empty, 1, weights.sum(dim, keepdims=True))


lowers("softmax _softmax")(functools.partial(_softmax, nn.softmax))
lowers("log_softmax _log_softmax")(functools.partial(_softmax, nn.log_softmax))
lowers("_safe_softmax")(functools.partial(_softmax, safe_softmax))


def _standardised(x: Tensor, axes: Shape, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With its mean and the reciprocal of its deviation."""
    x = wide(x, x.dtype)
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    scale = elementwise("rsqrt", np.mean(centred * centred, axes, keepdims=True) + eps)
    return centred * scale, mean, scale


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = x if weight is None else x * wide(weight, x.dtype)
    return x if bias is None else x + wide(bias, x.dtype)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values` shaped to broadcast along dimension 1 of `x`."""
    return None if values is None else np.expand_dims(wide(values, x.dtype), tuple(range(1, x.ndim - 1)))


@lowers("native_layer_norm")
def _native_layer_norm(out: Any, x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float) -> Sequence[Tensor]:
    standard, mean, scale = _standardised(x, tuple(range(-len(shape), 0)), eps)
    return _affine(standard, weight, bias), mean, scale


lowers("layer_norm")(lambda out, *args: _native_layer_norm(out, *args[:5])[0])


@lowers("native_group_norm")
def _native_group_norm(out: Any, x: Tensor, weight: Tensor, bias: Tensor, *sizes_and_eps: Any) -> Sequence[Tensor]:
    batch, channels, _, groups, eps = sizes_and_eps
    grouped = x.reshape(batch, groups, channels // groups, *x.shape[2:])
    standard, mean, scale = _standardised(grouped, tuple(range(2, grouped.ndim)), eps)
    y = _affine(standard.reshape(x.shape), per_channel(weight, x), per_channel(bias, x))
    return y, mean.reshape(batch, groups), scale.reshape(batch, groups)


def _with_statistics(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    scale = _affine(elementwise("rsqrt", wide(variance, x.dtype) + eps), weight, None)
    return _affine(wide(x, x.dtype) - per_channel(mean, x), per_channel(scale, x), per_channel(bias, x))


@lowers("batch_norm")
def _batch_norm(out: TensorType, *args: Any) -> Tensor:
    x, weight, bias, mean, variance, training, _, eps, _ = args
    return NotImplemented if training else _with_statistics(x, weight, bias, mean, variance, eps)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_in_eval(out: Sequence[TensorType], *args: Any) -> Sequence[Tensor]:
    """The backward pass reads the running statistics, and not the two saved ones."""
    x, weight, bias, mean, variance, _, eps = args
    return _with_statistics(x, weight, bias, mean, variance, eps), *(full(t.shape, 0, t.dtype) for t in out[1:])
