"""The shape rule, kernel and FLOP count of convolution, with its dimensions in any order."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from expanders.contraction import accumulator
from expanders.core.signature import Signature, require, require_dims
from expanders.windows.geometry import Span, checked_spans, windows_of
from layouts import Array, Shape, TensorType
from layouts.types import kind_of

_PATCH_ELEMENTS = 1 << 22  # the kernel copies about this many elements out of the windows at a time


def conv_spans(x_shape: Shape, w_shape: Shape, attrs: Mapping[str, Any]) -> list[Span]:
    sizes, window = [x_shape[d] for d in attrs["x_dims"][2:]], [w_shape[d] for d in attrs["w_dims"][2:]]
    return checked_spans(sizes, window, attrs["strides"], attrs["padding"], attrs["x_dilation"], attrs["w_dilation"])


def conv_type(x: TensorType, w: TensorType, **attrs: Any) -> TensorType:
    x_dims, w_dims, out_dims = attrs["x_dims"], attrs["w_dims"], attrs["out_dims"]
    require(x.rank == w.rank >= 2, "the input and the kernel need the same rank, at least 2")
    for dims in (x_dims, w_dims, out_dims):
        require(len(dims) == x.rank, f"{dims} does not name all {x.rank} dimensions")
        require_dims(dims, x.rank)
    require(len(attrs["reverse"]) == x.rank - 2, f"`reverse` needs {x.rank - 2} entries")
    batch, features, outs, ins = x.shape[x_dims[0]], x.shape[x_dims[1]], w.shape[w_dims[0]], w.shape[w_dims[1]]
    feature_groups, batch_groups = attrs["feature_groups"], attrs["batch_groups"]
    require(min(feature_groups, batch_groups) == 1, "group counts start at 1, and only one may be larger")
    require(
        features == ins * feature_groups,
        f"the input has {features} features, but the kernel takes {ins * feature_groups}",
        "Give the kernel as many input features as each group of the input has.",
    )
    require(batch % batch_groups == 0, f"{batch_groups} groups do not divide the batch of {batch}")
    require(outs % (feature_groups * batch_groups) == 0, f"the groups do not divide the {outs} output features")
    sizes = (batch // batch_groups, outs, *(span.outputs for span in conv_spans(x.shape, w.shape, attrs)))
    return TensorType([sizes[out_dims.index(d)] for d in range(x.rank)], attrs["dtype"])


def convolution(x: Array, w: Array, **attrs: Any) -> Array:
    result = conv_type(TensorType(x.shape, x.dtype), TensorType(w.shape, w.dtype), **attrs)
    if not (result.size and x.size and w.size):
        return np.zeros(result.shape, result.dtype)
    spans, wide = conv_spans(x.shape, w.shape, attrs), accumulator(result.dtype)
    if kind_of(x.dtype) == kind_of(w.dtype) == kind_of(wide) == "f":
        wide = max(wide, x.dtype, w.dtype, key=lambda t: t.itemsize)
    x = x.transpose(attrs["x_dims"]).astype(wide, copy=False)
    w = w.transpose(attrs["w_dims"]).astype(wide, copy=False)
    w = np.flip(w, tuple(2 + i for i, flipped in enumerate(attrs["reverse"]) if flipped))
    groups, ins = attrs["feature_groups"] * attrs["batch_groups"], w.shape[1]
    if attrs["batch_groups"] > 1:
        x = x.reshape(groups, -1, *x.shape[1:])
    else:
        x = x.reshape(len(x), groups, ins, *x.shape[2:]).swapaxes(0, 1)
    product = _grouped_product(x, w.reshape(groups, len(w) // groups, -1), spans or [Span(1, 1)], len(spans))
    ordered = product.swapaxes(0, 1).reshape([result.shape[d] for d in attrs["out_dims"]])
    return ordered.transpose(np.argsort(attrs["out_dims"])).astype(result.dtype, copy=False)


def _grouped_product(x: Array, w: Array, spans: list[Span], rank: int) -> Array:
    """(group, batch, in, *spatial) by (group, out, in * taps) gives (group, batch, out, *outputs)."""
    view, rank = windows_of(x if rank else x[..., None], spans, 0), len(spans)
    view = np.moveaxis(view, range(3, 3 + rank), range(-rank, 0))
    groups, batch, outputs = *x.shape[:2], view.shape[-rank:]
    result = np.empty((groups, batch, w.shape[1], *outputs), x.dtype)
    images = max(_PATCH_ELEMENTS * batch // view.size, 1)
    rows = max(_PATCH_ELEMENTS * batch * outputs[0] // (view.size * images), 1)
    for image in range(0, batch, images):
        for row in range(0, outputs[0], rows):
            part: Any = np.s_[:, image : image + images, ..., row : row + rows] + (slice(None),) * (rank - 1)
            patches = view[part].reshape(*view[part].shape[:2], w.shape[2], -1)
            result[part] = (w[:, None] @ patches).reshape(result[part].shape)
    return result


def conv_flops(sig: Signature) -> float:
    """Padding and holes are free."""
    (x, w), attrs = sig.operands, sig.attrs
    batch: int = x.shape[attrs["x_dims"][0]] // attrs["batch_groups"]
    features: int = math.prod(w.shape[d] for d in attrs["w_dims"][:2])
    return 2 * batch * features * math.prod(span.products() for span in conv_spans(x.shape, w.shape, attrs))
