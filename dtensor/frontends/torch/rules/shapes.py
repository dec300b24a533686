"""Casts, views, slices, joins and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.frontends.numpy import Tracer, active
from dtensor.frontends.numpy.operands import Tensor, along, elementwise, emit, full, lift
from dtensor.frontends.torch.rules.pointwise import operand
from dtensor.frontends.torch.rules.table import dim_of, lowers
from layouts import TensorType


@lowers("to _to_copy type_as prims.convert_element_type")
def _cast(out: TensorType, x: Tensor, *_: Any) -> Tensor:
    """In PyTorch this one dtype saturates, where others overflow."""
    if out.dtype.name != "float8_e4m3fn" or x.dtype == out.dtype:
        return x
    return np.clip(lift(x, np.float32), -448, 448)


lowers("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")(lambda out, x, *_: x)
lowers("expand expand_as")(lambda out, x, *_, implicit=False: np.broadcast_to(x, out.shape))
lowers("copy")(lambda out, x, source, _: full(out.shape, _cast(out, source), out.dtype))
lowers("prims.broadcast_in_dim")(lambda out, x, shape, dims: Tracer(active().broadcast(x.value, shape, dims)))
lowers("unsqueeze")(lambda out, x, dim: np.expand_dims(x, dim))
lowers("permute prims.transpose")(lambda out, x, dims: np.transpose(x, dims))
lowers("transpose")(lambda out, x, first, second: np.swapaxes(x, first, second) if x.ndim else x)
lowers("t")(lambda out, x: x.T)
lowers("flip")(lambda out, x, dims: np.flip(x, dims) if x.ndim else x)
lowers("repeat")(lambda out, x, counts: np.tile(x, counts))
lowers("diagonal")(lambda out, x, *args: np.diagonal(x, *args))
lowers("tril")(lambda out, x, offset: np.tril(x, offset))
lowers("triu")(lambda out, x, offset: np.triu(x, offset))
lowers("roll")(lambda out, x, shifts, dims: np.roll(x, shifts, dims) if dims else np.roll(x, shifts[0]))
lowers("select")(lambda out, x, dim, index: x[along(dim, index)])
lowers("slice")(lambda out, x, dim, *bounds: x[along(dim, slice(*bounds))])
lowers("unbind")(lambda out, x, dim: np.unstack(x, axis=dim))
lowers("stack")(lambda out, xs, dim: np.stack([lift(x, out.dtype) for x in xs], dim))
lowers("view_as_real")(lambda out, x: np.stack([x.real, x.imag], -1))
lowers("view_as_complex")(lambda out, x: elementwise("complex", x[..., 0], x[..., 1]))


@lowers("view reshape _unsafe_view _reshape_alias flatten unflatten squeeze view_as reshape_as")
def _reshape(out: TensorType, x: Tensor, *_: Any) -> Tensor:
    return Tracer(active().reshape(x.value, out.shape))


@lowers("view.dtype")
def _bitcast(out: TensorType, x: Tensor, dtype: Any) -> Tensor:
    if out.dtype.itemsize > x.itemsize:
        x = x.reshape(*out.shape, -1)
    return emit("bitcast_convert", x, dtype=out.dtype).reshape(out.shape)


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk")
def _split(out: Sequence[TensorType], x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    ends = itertools.accumulate([part.shape[dim] for part in out], initial=0)
    return [x[along(dim, slice(*bounds))] for bounds in itertools.pairwise(ends)]


@lowers("cat")
def _cat(out: TensorType, xs: Sequence[Tensor], dim: int) -> Tensor:
    parts = [lift(x, out.dtype) for x in xs if x.size]
    return np.concatenate(parts, dim) if parts else full(out.shape, 0, out.dtype)


def _overwritten(x: Tensor, key: Any, update: Tensor) -> Tensor:
    x = x.copy()
    x[key] = update
    return x


lowers("select_scatter")(lambda out, x, update, dim, index: _overwritten(x, along(dim, index), update))
lowers("slice_scatter")(lambda out, x, update, dim, *bounds: _overwritten(x, along(dim, slice(*bounds)), update))


@lowers("diagonal_scatter")
def _diagonal_scatter(out: TensorType, x: Tensor, update: Tensor, offset: int, first: int, second: int) -> Tensor:
    places = np.arange(update.shape[-1])
    key = (..., places + max(-offset, 0), places + max(offset, 0))
    return np.moveaxis(_overwritten(np.moveaxis(x, (first, second), (-2, -1)), key, update), (-2, -1), (first, second))


@lowers("slice_backward")
def _slice_backward(out: TensorType, part: Tensor, shape: Sequence[int], dim: int, *bounds: int) -> Tensor:
    """A pad, so that the gradients of neighbouring slices add up to one concatenation."""
    dim = dim_of(dim, part)
    span = range(shape[dim])[slice(*bounds)]
    if not span:
        return full(shape, 0, out.dtype)
    holes = span.step - 1 if len(span) > 1 else 0
    return Tracer(active().pad_dim(part.value, dim, span[0], shape[dim] - span[-1] - 1, interior=holes))


@lowers("select_backward")
def _select_backward(out: TensorType, part: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    index %= shape[dim]
    return _slice_backward(out, np.expand_dims(part, dim), shape, dim, index, index + 1)


def _widths(x: Tensor, pads: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last dimension first."""
    pairs = list(zip(pads[::2], pads[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@lowers("constant_pad_nd")
def _pad(out: TensorType, x: Tensor, pads: Sequence[int], fill: Any) -> Tensor:
    low, high = zip(*_widths(x, pads), strict=True)
    return emit("pad", x, operand(fill, x.dtype), low=low, high=high, interior=(0,) * x.ndim)


for _name, _mode in [("reflection", "reflect"), ("replication", "edge")]:
    lowers(" ".join(f"{_name}_pad{n}d" for n in (1, 2, 3)))(
        lambda out, x, pads, mode=_mode: np.pad(x, _widths(x, pads), mode) if min(pads) >= 0 else NotImplemented
    )


@lowers("unfold")
def _unfold(out: TensorType, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    dim = dim_of(dim, x)
    return np.lib.stride_tricks.sliding_window_view(x, size, dim)[along(dim, slice(None, None, step))]
