"""The layers that NumPy lacks. They work on traced arrays and on plain ones.

Results keep their operand's floating-point dtype; narrow floats are computed in float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import numpy as np

from dtensor import random
from dtensor.frontends.numpy import linalg, picking, staged
from dtensor.frontends.numpy.operands import (
    Axis,
    Tensor,
    axes_of,
    elementwise,
    emit,
    floating,
    full,
    iota,
    lift,
    promote,
)
from expanders.contraction import accumulator
from expanders.core.body import Body
from layouts import Shape
from layouts.shards import identity

__all__ = [
    "avg_pool", "conv", "conv_transpose", "cross_entropy", "dropout", "elu", "embedding", "gelu", "layer_norm",
    "leaky_relu", "log_softmax", "logsumexp", "max_pool", "one_hot", "relu", "rms_norm", "segment_sum", "sigmoid",
    "silu", "softmax", "softplus", "solve_triangular", "top_k",
]  # fmt: skip

P = ParamSpec("P")
Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]
Pairs = tuple[tuple[int, int], ...]


def _in_floats(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Computes in at least float32, and rounds once to the dtype of the first operand."""

    @functools.wraps(function)
    def widened(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        x = floating(x)
        return lift(function(lift(x, accumulator(x.dtype)), *args, **kwargs), x.dtype)

    return staged(widened)


@staged
def relu(x: Tensor) -> Tensor:
    x = lift(x)
    return np.maximum(x, lift(0, x.dtype))


@_in_floats
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return np.where(x >= 0, x, slope * x)


@_in_floats
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return np.where(x > 0, x, alpha * np.expm1(x))


@_in_floats
def sigmoid(x: Tensor) -> Tensor:
    return elementwise("logistic", x)


@_in_floats
def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


@_in_floats
def softplus(x: Tensor) -> Tensor:
    return np.logaddexp(x, 0)


@_in_floats
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """With `approximate`, the tanh form."""
    if approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * elementwise("erfc", x * -math.sqrt(0.5))


@_in_floats
def softmax(x: Tensor, axis: Axis = -1) -> Tensor:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@_in_floats
def log_softmax(x: Tensor, axis: Axis = -1) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@_in_floats
def logsumexp(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    peak = x.max(axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axes_of(axis, x.ndim))


@_in_floats
def cross_entropy(logits: Tensor, labels: Tensor, axis: int = -1) -> Tensor:
    """The loss of each example. `labels` are classes, or probabilities shaped as `logits`.

    A class outside the range, such as -100 for padding, gives 0.
    """
    labels, (dim,) = lift(labels), axes_of(axis, logits.ndim)
    is_class = labels.dtype.kind in "iu" and labels.ndim < logits.ndim
    target = one_hot(labels, logits.shape[dim], bool, dim) if is_class else labels
    if target.shape != logits.shape:
        raise ValueError("the labels must be shaped as the logits, without the class axis if they are integers")
    surprise = -log_softmax(logits, dim)
    return np.sum(surprise, dim, where=target) if is_class else np.sum(surprise * target, dim, where=target != 0)


@_in_floats
def rms_norm(x: Tensor, scale: Tensor = None, axis: Axis = -1, eps: float = 1e-6) -> Tensor:
    normalised = x * elementwise("rsqrt", np.mean(x * x, axis, keepdims=True) + eps)
    return normalised if scale is None else normalised * scale


@_in_floats
def layer_norm(x: Tensor, scale: Tensor = None, bias: Tensor = None, axis: Axis = -1, eps: float = 1e-5) -> Tensor:
    normalised = rms_norm(x - x.mean(axis, keepdims=True), scale, axis, eps)
    return normalised if bias is None else normalised + bias


@_in_floats
def dropout(x: Tensor, rate: float, key: Tensor) -> Tensor:
    """Zero each element with probability `rate`, and scale the rest to keep the mean."""
    if not isinstance(rate, int | float):
        rate = lift(rate)
    elif not 0 <= rate <= 1:
        raise ValueError(f"the rate {rate} is not between 0 and 1")
    elif not rate:
        return x.copy()
    return np.where(random.bernoulli(key, lift(1 - rate, np.float32), x.shape), x / (1 - rate), 0)


@staged
def one_hot(indices: Tensor, depth: int, dtype: Any = np.float32, axis: int = -1) -> Tensor:
    """An index outside range(depth) gives all zeros."""
    column: Tensor = np.expand_dims(lift(indices), axis)
    (dim,) = axes_of(axis, column.ndim)
    return lift(column == iota(column.type.with_dim(dim, depth).shape, dim), dtype)


@staged
def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """The rows of `table` at `ids`. Unlike `table[ids]`, it also takes a plain table with traced ids."""
    return np.take(lift(table), ids, 0)


@staged
def segment_sum(data: Tensor, ids: Tensor, count: int) -> Tensor:
    """Row `i` is the sum of the rows of `data` whose id is `i`. Ids outside range(count) are dropped."""
    return picking.segment_sum(lift(data), lift(ids), count)


@staged
def top_k(x: Tensor, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest values, falling, and their int32 indices. The lower index wins a tie."""
    values, indices = emit("top_k", np.moveaxis(lift(x), axis, -1), k=k)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


@staged
def solve_triangular(a: Tensor, b: Tensor, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """The x with `a @ x == b`, reading one triangle of `a`."""
    return linalg.solve_triangular(a, b, lower, unit_diagonal)


def _each(sizes: Sizes, count: int) -> Shape:
    each = tuple(np.broadcast_to(sizes, count).tolist())
    if min(each, default=1) < 1:
        raise ValueError(f"windows, strides and dilations must be positive, not {sizes}")
    return each


def _pairs(padding: Padding, sizes: Shape, spans: Sequence[int], strides: Shape) -> Pairs:
    """The padding before and after each spatial dimension. "same" gives ceil(size / stride) windows."""
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise ValueError(f"the padding {padding!r} is not 'same', 'valid', or numbers")
        totals = [max(span - (n - 1) % stride - 1, 0) for n, span, stride in zip(sizes, spans, strides, strict=True)]
        return tuple((total // 2, total - total // 2) if padding.lower() == "same" else (0, 0) for total in totals)
    entries = [padding] * len(sizes) if isinstance(padding, int) else padding
    if len(entries) != len(sizes):
        raise ValueError(f"the padding {padding} does not have one entry for each of {len(sizes)} spatial dimensions")
    return tuple((entry, entry) if isinstance(entry, int) else (entry[0], entry[1]) for entry in entries)


class _Filter:
    """The operands of a convolution, with their dimensions in the order (batch or out, feature or in, *spatial)."""

    def __init__(self, x: Tensor, w: Tensor, stride: Sizes, dilation: Sizes, channels_first: bool) -> None:
        self.x, self.w = promote(lift(x), lift(w))
        rank = self.x.ndim
        if rank < 3 or self.w.ndim != rank:
            raise ValueError("the input and the kernel need one rank: two dimensions more than the spatial ones")
        self.x_dims = tuple(range(rank)) if channels_first else (0, rank - 1, *range(1, rank - 1))
        self.w_dims = tuple(range(rank)) if channels_first else (rank - 1, rank - 2, *range(rank - 2))
        self.strides, self.dilation = _each(stride, rank - 2), _each(dilation, rank - 2)
        self.sizes = tuple(self.x.shape[d] for d in self.x_dims[2:])
        self.spans = [(self.w.shape[d] - 1) * n + 1 for d, n in zip(self.w_dims[2:], self.dilation, strict=True)]

    def apply(self, padding: Pairs, groups: int = 1, transposed: bool = False) -> Tensor:
        ones, (outputs, inputs, *spatial) = (1,) * len(self.sizes), self.w_dims
        return emit(
            "convolution",
            self.x,
            np.flip(self.w, tuple(spatial)) if transposed else self.w,
            x_dims=self.x_dims,
            w_dims=(inputs, outputs, *spatial) if transposed else self.w_dims,
            out_dims=self.x_dims,
            strides=ones if transposed else self.strides,
            padding=padding,
            x_dilation=self.strides if transposed else ones,
            w_dilation=self.dilation,
            reverse=(False,) * len(ones),
            feature_groups=groups,
            batch_groups=1,
            dtype=self.x.dtype,
        )


@staged
def conv(
    x: Tensor,
    w: Tensor,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    channels_first: bool = False,
) -> Tensor:
    """Cross-correlation of x[batch, *spatial, in] with w[*window, in // groups, out].

    With `channels_first` they are x[batch, in, *spatial] and w[out, in // groups, *window].
    """
    layer = _Filter(x, w, stride, dilation, channels_first)
    return layer.apply(_pairs(padding, layer.sizes, layer.spans, layer.strides), groups)


@staged
def conv_transpose(
    x: Tensor,
    w: Tensor,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    channels_first: bool = False,
) -> Tensor:
    """The adjoint of `conv` with the same arguments, so `w` is [*window, out, in], or [in, out, *window].

    With "same" each spatial size is multiplied by its stride.
    """
    layer = _Filter(x, w, stride, dilation, channels_first)
    grown = tuple(n * step for n, step in zip(layer.sizes, layer.strides, strict=True))
    forward, is_same = _pairs(padding, grown, layer.spans, layer.strides), str(padding).lower() == "same"
    backward = tuple(
        (span - 1 - low, step - 1 + low if is_same else span - 1 - high)
        for span, step, (low, high) in zip(layer.spans, layer.strides, forward, strict=True)
    )
    return layer.apply(backward, transposed=True)


def _pool(kind: str, x: Tensor, window: Sizes, stride: Sizes | None, padding: Padding, channels_first: bool) -> Tensor:
    if x.ndim < 3:
        raise ValueError("the input needs a batch, channels and at least one spatial dimension")
    count, first = x.ndim - 2, 2 if channels_first else 1
    spans, strides = _each(window, count), _each(window if stride is None else stride, count)

    def on_all(spatial: tuple[Any, ...], rest: Any) -> tuple[Any, ...]:
        return (rest,) * first + spatial + (rest,) * (2 - first)

    return emit(
        "reduce_window",
        x,
        lift(identity("max" if kind == "maximum" else "sum", x.dtype), x.dtype),
        window=on_all(spans, 1),
        strides=on_all(strides, 1),
        padding=on_all(_pairs(padding, x.shape[first : first + count], spans, strides), (0, 0)),
        base_dilation=(1,) * x.ndim,
        window_dilation=(1,) * x.ndim,
        body=Body.of(kind, x.dtype),
    )


@staged
def max_pool(
    x: Tensor, window: Sizes, stride: Sizes | None = None, padding: Padding = "valid", channels_first: bool = False
) -> Tensor:
    """The maximum over each window of x[batch, *spatial, channel]. The stride is the window unless given."""
    return _pool("maximum", lift(x), window, stride, padding, channels_first)


@_in_floats
def avg_pool(
    x: Tensor, window: Sizes, stride: Sizes | None = None, padding: Padding = "valid", channels_first: bool = False
) -> Tensor:
    """As `max_pool`, for the mean. Padding does not count towards it."""
    totals = _pool("add", x, window, stride, padding, channels_first)
    if str(padding).lower() in ("valid", "0"):
        return totals / math.prod(_each(window, x.ndim - 2))
    ones = full(x.type.with_dim(0, 1).with_dim(1 if channels_first else x.ndim - 1, 1).shape, 1, x.dtype)
    return totals / _pool("add", ones, window, stride, padding, channels_first)
