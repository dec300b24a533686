"""np.linalg: norms, and what Cholesky, QR and triangular solves can give."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dtensor.frontends.numpy.dispatch import implements, unsupported
from dtensor.frontends.numpy.operands import Axis, Tensor, axes_of, emit, inexact, lift, promote
from dtensor.frontends.numpy.statistics import squared_magnitude


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


@implements(np.linalg.vector_norm)
def _vector_norm(x: Tensor, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    x = inexact(x)
    if ord == 2:
        return np.sqrt(squared_magnitude(x).sum(axis, keepdims=keepdims))
    size = abs(x)
    if ord == np.inf:
        return size.max(axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return size.min(axis, keepdims=keepdims)
    if ord in (0, 1):
        return (size if ord else lift(size != 0, size.dtype)).sum(axis, keepdims=keepdims)
    return (size ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


@implements(np.linalg.norm)
def _norm(x: Tensor, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    dims = axes_of(axis, x.ndim)
    if ord is None or len(dims) == 1 or (ord == "fro" and len(dims) == 2):
        return _vector_norm(x, dims, keepdims, 2 if ord in (None, "fro") else ord)
    if len(dims) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise unsupported(f"the norm {ord!r} over {len(dims)} dimensions")
    sums = _vector_norm(x, dims[abs(ord) != 1], True, 1)
    return (sums.max if ord > 0 else sums.min)(dims, keepdims=keepdims)


implements(np.linalg.matrix_norm)(lambda x, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims))


@implements(np.linalg.cholesky)
def _cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return emit("cholesky", inexact(a), lower=not upper)


@implements(np.linalg.qr)
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "r") and (mode != "complete" or a.shape[-2] > a.shape[-1]):
        raise unsupported(f"np.linalg.qr of this shape with mode={mode!r}")
    factors = QRResult(*emit("qr", inexact(a)))
    return factors.R if mode == "r" else factors


def solve_triangular(a: Tensor, b: Tensor, lower: bool, unit_diagonal: bool = False) -> Tensor:
    """A one-dimensional `b` is a vector; leading dimensions broadcast."""
    a, b = promote(inexact(a), inexact(b))
    if b.ndim == 1:
        return solve_triangular(a, b[:, None], lower, unit_diagonal)[..., 0]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return emit("triangular_solve", a, b, left=True, lower=lower, unit_diagonal=unit_diagonal, transpose="NO_TRANSPOSE")


def _require_square(a: Tensor) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError("the matrix must be square")


@implements(np.linalg.solve)
def _solve(a: Tensor, b: Tensor) -> Tensor:
    a, b = promote(inexact(a), inexact(b))
    _require_square(a)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    q, r = _qr(a)
    return solve_triangular(r, q.mT.conj() @ b, lower=False)


@implements(np.linalg.inv)
def _inv(a: Tensor) -> Tensor:
    _require_square(a)
    q, r = _qr(a)
    return solve_triangular(r, q.mT.conj(), lower=False)


@implements(np.linalg.matrix_power, aliases=True)
def _matrix_power(a: Tensor, n: int) -> Tensor:
    _require_square(a)
    if not n:
        return np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype, like=a), a.shape).copy()
    result = base = _inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
