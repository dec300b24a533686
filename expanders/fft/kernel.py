"""The shape rule and kernel of fft."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from expanders.core.signature import require, require_dims
from layouts import Array, Shape, TensorType
from layouts.types import DType

MODES = ("fft", "ifft", "rfft", "irfft")
NORMS = ("backward", "forward", "ortho")
_COMPLEX: dict[DType, DType] = {np.dtype("float32"): np.dtype("complex64"), np.dtype("float64"): np.dtype("complex128")}
_COLLIDING_BYTES, _STRIP_BYTES, _LINE_BYTES = 1 << 14, 1 << 21, 64
_REAL = {wide: real for real, wide in _COMPLEX.items()}


def spectrum_size(length: int) -> int:
    """How many frequencies a real transform keeps."""
    return length // 2 + 1 if length else 0


def fft_flops(spectrum: TensorType, lengths: Shape) -> float:
    return 5 * spectrum.size * math.log2(math.prod(lengths) or 1)


def fft_type(x: TensorType, mode: str, dims: Shape, lengths: Shape, norm: str) -> TensorType:
    require(mode in MODES, f"{mode!r} is not a mode", f"Choose from {', '.join(MODES)}.")
    require(norm in NORMS, f"{norm!r} is not a norm", f"Choose from {', '.join(NORMS)}.")
    require_dims(dims, x.rank)
    require(dims and len(dims) == len(lengths), "it needs one length for each of one or more dimensions")
    accepted = _COMPLEX if mode == "rfft" else _REAL
    require(x.dtype in accepted, f"it cannot take {x.dtype}", f"Convert to {' or '.join(map(str, accepted))}.")
    half = spectrum_size(lengths[-1])
    sizes = (*lengths[:-1], half) if mode == "irfft" else lengths
    require(
        tuple(x.shape[d] for d in dims) == sizes,
        f"the transformed dimensions are not of sizes {sizes}",
        "Pad or slice the operand first.",
    )
    if mode in ("fft", "ifft"):
        return x
    return x.with_dim(dims[-1], half if mode == "rfft" else lengths[-1]).with_dtype(accepted[x.dtype])


@functools.cache
def _library() -> Any:
    """SciPy's transforms are several times faster than NumPy's in single precision."""
    try:
        import scipy.fft
    except ImportError:
        return np.fft
    return scipy.fft


def fft(x: Array, mode: str, dims: Shape, lengths: Shape, norm: str, reuse: bool = False) -> Array:
    """With `reuse`, which is no attribute of the op, the caller gives up `x` to be overwritten."""
    result = fft_type(TensorType(x.shape, x.dtype), mode, dims, lengths, norm)
    if not x.size:
        return np.zeros(result.shape, result.dtype)
    has_scipy = _library() is not np.fft
    if has_scipy and mode in ("fft", "ifft") and len(dims) == 1 and _has_colliding_rows(x, dims[0]):
        return _in_strips(x, x if reuse else np.empty_like(x), getattr(_library(), mode), dims[0], norm)
    options = {"overwrite_x": True} if reuse and has_scipy else {}
    transformed: Array = getattr(_library(), f"{mode}n")(x, lengths, dims, norm, **options)
    return transformed.astype(result.dtype, copy=False)


def _has_colliding_rows(x: Array, dim: int) -> bool:
    """Whether the elements of a line lie a large power of two apart, and so compete for one cache set."""
    is_large = x.shape[dim] * x.strides[dim] >= 4 * _STRIP_BYTES
    return x.flags.c_contiguous and x.strides[dim] % _COLLIDING_BYTES == 0 and is_large and 64 <= x.shape[dim] <= 4096


def _in_strips(x: Array, result: Array, transform: Any, dim: int, norm: str) -> Array:
    """A few columns at a time, in a buffer whose rows are staggered by one cache line."""
    length, columns = x.shape[dim], math.prod(x.shape[dim + 1 :])
    width = _STRIP_BYTES // (length * x.itemsize)
    buffer = np.empty((length, width + _LINE_BYTES // x.itemsize), x.dtype)
    for source, target in zip(x.reshape(-1, length, columns), result.reshape(-1, length, columns), strict=True):
        for start in range(0, columns, width):
            strip = buffer[:, : min(width, columns - start)]
            strip[...] = source[:, start : start + width]
            target[:, start : start + width] = transform(strip, axis=0, norm=norm, overwrite_x=True)
    return result
