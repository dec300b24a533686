"""Adaptive average pools and interpolation, and their gradients: a fixed sparse matrix along each dimension."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dtensor.frontends.numpy.operands import Tensor, along, lift
from dtensor.frontends.torch.calls import Unsupported
from dtensor.frontends.torch.rules.table import lowers, wide
from layouts import Array, TensorType
from layouts.types import kind_of

MAX_LENGTH = 4096
"""The matrices are found densely, so longer dimensions go by PyTorch's decomposition."""


def _apply(x: Tensor, dim: int, matrix: Array) -> Tensor:
    """`matrix[i, j]` is the share of element j of `x` in element i of the result. `dim` counts from the end."""
    rows, columns = matrix.shape
    if rows % columns == 0 and np.array_equal(matrix, np.eye(columns).repeat(rows // columns, 0)):
        return np.repeat(x, rows // columns, dim)
    if columns % rows == 0 and np.array_equal(matrix, np.eye(rows).repeat(columns // rows, 1) * matrix[0, 0]):
        blocks = x.reshape(*x.shape[:dim], rows, -1, *x.shape[x.ndim + dim + 1 :])
        return blocks.sum(dim) * float(matrix[0, 0])
    taps = np.argsort(matrix == 0, axis=1, stable=True)[:, : (matrix != 0).sum(1).max()]
    shares = np.expand_dims(np.take_along_axis(matrix, taps, 1), tuple(range(2, 1 - dim)))
    return np.sum(x[along(dim, taps)] * lift(shares, x.dtype), dim, where=shares != 0)


def _resample(
    line: Callable[..., Any], count: int, is_gradient: bool, out: TensorType, x: Tensor, *rest: Any
) -> Tensor:
    """`line` is PyTorch's op for one dimension. Its image of the identity is the matrix."""
    if line is torch.ops.aten.upsample_linear1d.default and kind_of(out.dtype) != "f":
        raise Unsupported("of integers")
    if max(*x.shape[-count:], *out.shape[-count:]) > MAX_LENGTH:
        return NotImplemented
    options, x = rest[1 + is_gradient :], wide(x, out.dtype)
    for dim in range(-count, 0):
        before, after = (out.shape[dim], x.shape[dim]) if is_gradient else (x.shape[dim], out.shape[dim])
        own = (*options[:-count], options[dim]) if options else ()  # the last ones are a scale for each dimension
        dtype = torch.float64 if x.dtype == np.float64 else torch.float32
        image = line(torch.eye(before, dtype=dtype, device="cpu")[None], [after], *own)[0].numpy()
        if line is torch.ops.aten.upsample_nearest1d.default and after in (before, 2 * before) and np.ptp(image.sum(1)):
            raise Unsupported("PyTorch's kernels disagree on this scale_factor, so give size instead")
        x = _apply(x, dim, image if is_gradient else image.T)
    return x


for _count, _linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    for _name, _line in {
        f"_adaptive_avg_pool{_count}d": torch.ops.aten.adaptive_avg_pool1d,
        f"upsample_nearest{_count}d": torch.ops.aten.upsample_nearest1d.default,
        f"_upsample_nearest_exact{_count}d": torch.ops.aten._upsample_nearest_exact1d.default,
        f"upsample_{_linear}{_count}d": torch.ops.aten.upsample_linear1d.default,
    }.items():
        lowers(f"{_name}.default")(functools.partial(_resample, _line, _count, False))
        lowers(f"{_name}_backward.default")(functools.partial(_resample, _line, _count, True))
