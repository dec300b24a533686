"""Convolutions and pools, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor import nn
from dtensor.frontends.numpy.operands import Tensor, emit, full, lift
from dtensor.frontends.numpy.reductions import flat_positions, scalar_body
from dtensor.frontends.torch.calls import Unsupported
from dtensor.frontends.torch.rules.normalisation import per_channel
from dtensor.frontends.torch.rules.table import lowers, wide
from expanders.core.body import Body
from layouts import Shape, TensorType
from layouts.shards import identity

Pairs = tuple[tuple[int, int], ...]


def _each(sizes: int | Sequence[int], count: int) -> Shape:
    return tuple(np.broadcast_to(sizes, count).tolist())


class _Window(NamedTuple):
    """One entry for each spatial dimension, which are the last ones."""

    sizes: Shape
    strides: Shape
    low: Shape
    dilation: Shape

    @staticmethod
    def of(count: int, sizes: Any, strides: Any, padding: Any, dilation: Any = 1) -> _Window:
        return _Window(*(_each(entries, count) for entries in (sizes, strides or sizes, padding, dilation)))

    @property
    def spans(self) -> Shape:
        return tuple((n - 1) * step + 1 for n, step in zip(self.sizes, self.dilation, strict=True))

    def padding(self, before: Shape, after: Shape) -> Pairs:
        """What makes exactly the windows of the shape `after` fit the shape `before`."""
        count = len(self.sizes)
        each = zip(before[-count:], after[-count:], self.strides, self.spans, self.low, strict=True)
        return tuple((low, (m - 1) * stride + span - n - low) for n, m, stride, span, low in each)

    def adjoint_padding(self, before: Shape, after: Shape) -> Pairs:
        """The padding that leads back from `after`, once dilated by the strides, to `before`."""
        pairs = zip(self.spans, self.padding(before, after), strict=True)
        return tuple((span - 1 - low, span - 1 - high) for span, (low, high) in pairs)

    def on_all(self, rank: int, padding: Pairs) -> dict[str, Any]:
        """The attributes of a windowed op, which cover the leading dimensions too."""
        rest = rank - len(self.sizes)
        ones = (1,) * rest
        return {"window": ones + self.sizes, "strides": ones + self.strides, "padding": ((0, 0),) * rest + padding}

    def reduce(self, operands: Sequence[Tensor], body: Body, padding: Pairs, spread: Shape = ()) -> Tensor:
        ones = (1,) * operands[0].ndim
        dilations = {
            "base_dilation": ones[len(spread) :] + spread,
            "window_dilation": ones[len(self.sizes) :] + self.dilation,
        }
        return emit("reduce_window", *operands, **self.on_all(len(ones), padding), **dilations, body=body)


def _convolve(x: Tensor, w: Tensor, padding: Pairs, **changes: Any) -> Tensor:
    dims, ones = tuple(range(x.ndim)), (1,) * len(padding)
    plain = {
        "x_dims": dims, "w_dims": dims, "out_dims": dims, "strides": ones, "padding": padding, "x_dilation": ones,
        "w_dilation": ones, "reverse": (False,) * len(ones), "feature_groups": 1, "batch_groups": 1, "dtype": x.dtype,
    }  # fmt: skip
    return emit("convolution", x, lift(w, x.dtype), **plain | changes)


def _correlate(x: Tensor, w: Tensor, window: _Window, groups: int) -> Tensor:
    return nn.conv(x, lift(w, x.dtype), window.strides, window.low, window.dilation, groups, channels_first=True)


def _adjoint(y: Tensor, w: Tensor, window: _Window, groups: int, shape: Shape) -> Tensor:
    """The gradient of `_correlate` in its input, of `shape`, which is also the transposed convolution."""
    spatial = tuple(range(2, w.ndim))
    if groups > 1:
        w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(0, 1).reshape(len(w) // groups, -1, *w.shape[2:])
    return _convolve(
        y,
        np.flip(w, spatial),
        window.adjoint_padding(shape, y.shape),
        w_dims=(1, 0, *spatial),
        x_dilation=window.strides,
        w_dilation=window.dilation,
        feature_groups=groups,
    )


def _kernel_gradient(x: Tensor, y: Tensor, window: _Window, groups: int) -> Tensor:
    swapped = dict.fromkeys(["x_dims", "w_dims", "out_dims"], (1, 0, *range(2, x.ndim)))
    padding = window.padding(x.shape, y.shape)
    return _convolve(x, y, padding, **swapped, strides=window.dilation, w_dilation=window.strides, batch_groups=groups)


@lowers("convolution")
def _convolution(out: TensorType, x: Tensor, w: Tensor, bias: Tensor, *options: Any) -> Tensor:
    strides, padding, dilation, is_transposed, _, groups = options
    x, window = lift(x, out.dtype), _Window.of(w.ndim - 2, w.shape[2:], strides, padding, dilation)
    y = _adjoint(x, w, window, groups, out.shape) if is_transposed else _correlate(x, w, window, groups)
    return y if bias is None else y + lift(per_channel(bias, y), out.dtype)


@lowers("conv1d.default conv2d.default conv3d.default")
def _conv(out: TensorType, x: Tensor, w: Tensor, bias: Tensor, *options: Any) -> Tensor:
    *geometry, groups = options
    return _convolution(out, x, w, bias, *geometry, False, 0, groups) if x.ndim == w.ndim else NotImplemented


@lowers("convolution_backward")
def _convolution_backward(out: Any, g: Tensor, x: Tensor, w: Tensor, bias_shape: Any, *options: Any) -> list[Tensor]:
    strides, padding, dilation, is_transposed, _, groups, _ = options
    window, of_bias = _Window.of(w.ndim - 2, w.shape[2:], strides, padding, dilation), g.sum((0, *range(2, g.ndim)))
    if is_transposed:
        of_input = _correlate(g, w, window, groups)[tuple(map(slice, x.shape))]  # output padding may add windows
        return [of_input, _kernel_gradient(g, x, window, groups), of_bias]
    return [_adjoint(g, w, window, groups, x.shape), _kernel_gradient(x, g, window, groups), of_bias]


def _pool_padding(window: _Window, before: Shape, after: Shape) -> Pairs:
    return tuple((low, max(high, 0)) for low, high in window.padding(before, after))


def _lowest(x: Tensor) -> Tensor:
    return lift(identity("max", x.dtype), x.dtype)


def _max_pool(count: int, out: TensorType, x: Tensor, *options: Any) -> Tensor:
    window = _Window.of(count, *options[:4])
    return window.reduce([x, _lowest(x)], Body.of("maximum", x.dtype), _pool_padding(window, x.shape, out.shape))


def _first_largest(x: Tensor, i: Tensor, y: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    wins = (x > y) | ((x == y) & (i < j)) | ((x != x) & ((y == y) | (i > j)))
    return np.where(wins, x, y), np.where(wins, i, j)


def _max_pool_with_indices(count: int, out: Any, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    window, index = _Window.of(count, *options[:4]), out[1].dtype
    places = np.broadcast_to(flat_positions(x.shape[-count:], index), x.shape)
    operands = [x, places, _lowest(x), lift(identity("min", index), index)]
    body = scalar_body(_first_largest, x.dtype, index, x.dtype, index)
    _, indices = window.reduce(operands, body, _pool_padding(window, x.shape, out[0].shape))
    return _max_pool(count, out[0], x, *options), indices


def _adaptive_max_pool(count: int, out: Any, x: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    spans, rests = np.divmod(x.shape[-count:], out[0].shape[-count:])
    if rests.any():
        raise Unsupported("to a size that does not divide the input's")
    return _max_pool_with_indices(count, out, x, spans.tolist(), None, 0, 1)


def _to_indices(count: int, out: TensorType, g: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    """Each gradient goes to the element that its window chose."""
    rows = math.prod(x.shape[:-count])
    totals = full((rows, x.size // rows), 0, x.dtype)
    np.add.at(totals, (np.arange(rows)[:, None], indices.reshape(rows, -1)), g.reshape(rows, -1))
    return totals.reshape(x.shape)


def _max_pool_backward(count: int, out: TensorType, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    window = _Window.of(count, *options[:4])
    if max(window.dilation) > 1:
        return _to_indices(count, out, g, x, options[-1])
    geometry = window.on_all(x.ndim, _pool_padding(window, x.shape, g.shape))
    bodies = {"select": scalar_body(np.greater_equal, x.dtype, x.dtype), "scatter": Body.of("add", x.dtype)}
    return emit("select_and_scatter", x, g, lift(0, x.dtype), **geometry, **bodies)


def _divisor(window: _Window, before: Shape, after: Shape, counts_padding: bool, given: int | None = None) -> Any:
    """How many elements each window averages: one number if all agree."""
    count, factors = len(window.sizes), []
    for n, m, size, stride, low in zip(before[-count:], after[-count:], *window[:3], strict=True):
        starts, margin = np.arange(m) * stride - low, low * counts_padding
        factors.append(np.minimum(starts + size, n + margin) - np.maximum(starts, -margin))
    counts = functools.reduce(np.multiply.outer, factors)
    return given or (int(counts.max()) if counts.min() == counts.max() else counts)


def _avg_pool(count: int, out: TensorType, x: Tensor, *options: Any) -> Tensor:
    window, x = _Window.of(count, *options[:3]), wide(x, out.dtype)
    totals = window.reduce([x, lift(0, x.dtype)], Body.of("add", x.dtype), _pool_padding(window, x.shape, out.shape))
    return totals / lift(_divisor(window, x.shape, out.shape, *options[4:]), x.dtype)


def _avg_pool_backward(count: int, out: TensorType, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    window = _Window.of(count, *options[:3])
    shares = wide(g, out.dtype) / wide(_divisor(window, x.shape, g.shape, *options[4:]), out.dtype)
    operands, padding = [shares, lift(0, shares.dtype)], window.adjoint_padding(x.shape, g.shape)
    return window._replace(strides=(1,) * count).reduce(operands, Body.of("add", shares.dtype), padding, window.strides)


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d": _max_pool,
    "max_pool{}d_with_indices": _max_pool_with_indices,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _to_indices,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
}
for _name, _rule in _POOLS.items():
    for _count in (1, 2, 3):
        lowers(_name.format(_count))(functools.partial(_rule, _count))
