"""The LAPACK routines behind JAX's LU, eigenvalues, SVD and tridiagonal solve, with the results of its custom calls.

SciPy runs the very routine that XLA would, so pivots and the signs of vectors agree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from expanders.core.expander import Strategy
from expanders.core.factors import FactorExpander
from expanders.core.registry import register
from expanders.core.signature import Signature, require
from expanders.core.template import Local, LocalEmitter
from expanders.linalg.dense import batch_rule
from layouts import Array, DTensorError, TensorType

PREFIXES = {np.dtype(dtype): prefix for dtype, prefix in zip("fdFD", "sdcz", strict=True)}


class _Routine(NamedTuple):
    """`run(function, *arrays, **options)` solves one problem. Its last result is LAPACK's status."""

    options: tuple[str, ...]
    run: Callable[..., Sequence[Any]]


def _lu(getrf: Any, a: Array) -> Sequence[Any]:
    packed, pivots, status = getrf(a)
    return packed, pivots + 1, status


def _eigh(evd: Any, a: Array, mode: str, uplo: str) -> Sequence[Any]:
    values, vectors, status = evd(a, compute_v=mode == "V", lower=uplo == "L")
    return vectors, values, status


def _svd(svd: Any, a: Array, mode: str) -> Sequence[Any]:
    """The first result is scratch space, which XLA leaves overwritten."""
    if not np.isfinite(a).all():  # LAPACK may never return
        return a, np.nan, np.nan, np.nan, -4
    u, values, vt, status = svd(a, compute_uv=mode != "N", full_matrices=mode == "A")
    return a, values, u, vt, status


def _eig(geev: Any, a: Array, compute_left: str, compute_right: str) -> Sequence[Any]:
    is_real = a.dtype.kind == "f"
    if not np.isfinite(a).all():
        return *[np.nan] * (3 + is_real), -4
    *values, left, right, status = geev(a, compute_vl=compute_left == "V", compute_vr=compute_right == "V")
    sides = [x if wanted == "V" else np.zeros_like(a) for x, wanted in ((left, compute_left), (right, compute_right))]
    return *values, *(_conjugate_pairs(x, values[1]) if is_real else x for x in sides), status


def _conjugate_pairs(packed: Array, imaginary: Array) -> Array:
    """A real routine stores two conjugate vectors as their real and imaginary parts, side by side."""
    vectors, first = packed.astype(complex), np.flatnonzero(imaginary > 0)
    vectors[:, first] += 1j * packed[:, first + 1]
    vectors[:, first + 1] = vectors[:, first].conj()
    return vectors


def _tridiagonal_solve(gtsv: Any, below: Array, diagonal: Array, above: Array, b: Array) -> Sequence[Any]:
    if len(b) == 1:  # SciPy takes no empty diagonals
        return below, diagonal, above, b / diagonal, diagonal[0] == 0
    return below, diagonal, above, *gtsv(below[1:], diagonal, above[:-1], b)[-2:]


ROUTINES = {
    "getrf": _Routine((), _lu),
    "gtsv": _Routine((), _tridiagonal_solve),
    "geev": _Routine(("compute_left", "compute_right"), _eig),
    **dict.fromkeys(("syevd", "heevd"), _Routine(("mode", "uplo"), _eigh)),
    **dict.fromkeys(("gesdd", "gesvd"), _Routine(("mode",), _svd)),
}


def _types(*operands: TensorType, routine: str, **options: str) -> list[TensorType]:
    require(routine in ROUTINES and {*options} == {*ROUTINES[routine].options}, "the routine or an option is unknown")
    *diagonals, a = operands
    require(a.rank >= 2 and a.dtype in PREFIXES, "it takes float or complex matrices of single or double precision")
    *batch, m, n = a.shape
    require(diagonals == [a.with_shape((*batch, m))] * 3 * (routine == "gtsv"), "the operands do not fit the routine")
    status, real = TensorType(batch, np.int32), TensorType((*batch, min(m, n)), np.finfo(a.dtype).dtype)
    if routine == "gtsv":
        return [*operands, status]
    if routine == "getrf":
        return [a, real.with_dtype(np.int32), status]
    if routine in ("gesdd", "gesvd"):
        columns, rows = (m, n) if options["mode"] == "A" else (min(m, n),) * 2
        return [a, real, a.with_shape((*batch, m, columns)), a.with_shape((*batch, rows, n)), status]
    require(m == n, "the matrix is not square")
    if routine == "geev":
        values = [real, real] if a.dtype == real.dtype else [real.with_dtype(a.dtype)]
        return [*values, *[a.with_dtype(np.result_type(a.dtype, np.complex64))] * 2, status]
    require((routine == "syevd") == (a.dtype == real.dtype), "syevd takes real matrices, and heevd complex ones")
    return [a, real, status]


def lapack(*operands: Array, routine: str, **options: str) -> list[Array]:
    try:
        from scipy.linalg import lapack as library
    except ImportError:
        raise DTensorError(f"LAPACK's {routine} needs SciPy", "Install dtensor-spmd[scipy].") from None
    types = _types(*(TensorType(x.shape, x.dtype) for x in operands), routine=routine, **options)
    results, function = [np.zeros(t.shape, t.dtype) for t in types], PREFIXES[operands[0].dtype] + routine
    for index in np.ndindex(types[-1].shape) if operands[-1].size else ():
        parts = ROUTINES[routine].run(getattr(library, function), *(x[index] for x in operands), **options)
        for result, part in zip(results, parts, strict=True):
            result[index] = part
    return results


class _Lapack(FactorExpander):
    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        """Junk in the padding could keep an iteration from ending."""
        *rest, a = operands
        for dim, axes in enumerate(strategy.operands[-1].dims):
            a = emit.mask_padding(a, dim, axes, sig.operands[-1].shape[dim], 0)
        return super().expand(emit, sig, strategy, *rest, a)


register(
    _Lapack(
        "lapack",
        _types,
        lapack,
        rule=lambda sig: batch_rule(sig, sig.results[-1].rank),
        flops=lambda sig: sig.operands[-1].size * (8 if len(sig.operands) > 1 else min(sig.operands[0].shape[-2:])),
        doc="LU, eigenvalues, SVD or a tridiagonal solve. Batch dimensions may be sharded. Sends nothing.",
    )
)
