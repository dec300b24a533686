"""Cholesky, triangular solve and QR, on the last two dimensions. The others are batch dimensions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from expanders.core.body import Body
from expanders.core.expander import ManyOptions, Price, Strategy
from expanders.core.factors import FactorExpander, Rule
from expanders.core.registry import register
from expanders.core.signature import Signature, require
from expanders.core.template import Local, LocalEmitter
from expanders.kernels.scalars import widen
from layouts import Array, Mesh, TensorType
from layouts.routes import prime_axes
from layouts.types import kind_of

_TRANSPOSES = ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")


def _require_matrices(x: TensorType, square: bool = False) -> None:
    require(x.rank >= 2 and kind_of(x.dtype) in "fc", "it takes float or complex matrices")
    require(not square or x.shape[-1] == x.shape[-2], "the matrix is not square")


def _batch(sig: Signature) -> tuple[int, ...]:
    return tuple(range(sig.operands[0].rank - 2))


def batch_rule(sig: Signature, count: int | None = None) -> Rule:
    """Only the first `count` dimensions may be sharded: by default, all but the first operand's last two."""
    batch = _batch(sig) if count is None else tuple(range(count))
    operands, results = (
        tuple((*batch, *[None] * (t.rank - len(batch))) for t in types) for types in (sig.operands, sig.results)
    )
    return Rule(operands, results)


def _cholesky_type(x: TensorType, lower: bool) -> TensorType:
    _require_matrices(x, square=True)
    return x


def cholesky(x: Array, lower: bool) -> Array:
    """A matrix that is not positive definite gives NaNs, and spoils no other of its batch."""
    try:
        return np.linalg.cholesky(widen(x), upper=not lower).astype(x.dtype, copy=False)
    except np.linalg.LinAlgError:
        matrices = x.reshape(-1, *x.shape[-2:])
        if len(matrices) == 1:
            return np.full_like(x, np.nan)
        return np.concatenate([cholesky(half, lower) for half in np.array_split(matrices, 2)]).reshape(x.shape)


def _solve_type(
    a: TensorType, b: TensorType, left: bool, lower: bool, unit_diagonal: bool, transpose: str
) -> TensorType:
    _require_matrices(a, square=True)
    require(transpose in _TRANSPOSES, "the transpose is unknown", f"Use {', '.join(_TRANSPOSES)}.")
    require(a.dtype == b.dtype, "the operands differ in dtype", "Convert them to one dtype.")
    require(a.shape[:-1] == (*b.shape[:-2], b.shape[-2 if left else -1]) and a.rank == b.rank, "the shapes do not fit")
    return b


def _substitute(a: Array, x: Array, lower: bool, unit_diagonal: bool) -> None:
    """Solve in place, half by half, so that nearly all the work is in matrix products."""
    if (size := a.shape[-1]) <= 1:
        if not unit_diagonal:
            x /= a
        return
    halves = slice(size // 2), slice(size // 2, size)
    first, second = halves if lower else halves[::-1]
    _substitute(a[..., first, first], x[..., first, :], lower, unit_diagonal)
    x[..., second, :] -= a[..., second, first] @ x[..., first, :]
    _substitute(a[..., second, second], x[..., second, :], lower, unit_diagonal)


def triangular_solve(a: Array, b: Array, left: bool, lower: bool, unit_diagonal: bool, transpose: str) -> Array:
    a = widen(a.conj() if transpose == "ADJOINT" and a.dtype.kind == "c" else a)
    if (transpose != "NO_TRANSPOSE") == left:
        a, lower = a.mT, not lower
    x = widen(b if left else b.mT).copy()
    if x.size:
        _substitute(a, x, lower, unit_diagonal)
    return (x if left else x.mT).astype(b.dtype, copy=False)


def _solve_rule(sig: Signature) -> Rule:
    batch = _batch(sig)
    b = (*batch, None, len(batch)) if sig.attrs["left"] else (*batch, len(batch), None)
    return Rule(((*batch, None, None), b), (b,), linear=(("sum", (1,)),))


def _qr_type(x: TensorType) -> tuple[TensorType, TensorType]:
    _require_matrices(x)
    inner = min(x.shape[-2:])
    return x.with_dim(x.rank - 1, inner), x.with_dim(x.rank - 2, inner)


def qr(x: Array) -> list[Array]:
    return [factor.astype(x.dtype, copy=False) for factor in np.linalg.qr(widen(x))]


def _qr_rule(sig: Signature) -> Rule:
    batch, (height, width) = _batch(sig), sig.operands[0].shape[-2:]
    rows = (*batch, len(batch) if height > width > 0 else None, None)
    return Rule((rows,), (rows, (*batch, None, None)), moves=frozenset([len(batch)]))


def _matmul(emit: LocalEmitter, x: Local, y: Local) -> Local:
    batch = tuple(range(x.rank - 2))
    return emit.op("dot_general", x, y, batch=(batch, batch), contract=((x.rank - 1,), (x.rank - 2,)), dtype=x.dtype)


def _negative_diagonal(emit: LocalEmitter, r: Local) -> Local:
    on_diagonal = emit.compare("EQ", *(emit.iota(r.shape, r.rank - d, np.int32) for d in (1, 2)))
    negative = emit.op("and", on_diagonal, emit.compare("LT", emit.op("real", r), 0))
    return emit.op("reduce", negative, emit.constant(False), dims=(r.rank - 1,), body=Body.of("or", negative.dtype))


def _expand_tall_qr(emit: LocalEmitter, sig: Signature, strategy: Strategy, x: Local) -> Sequence[Local]:
    """TSQR: factor each block of rows, then the stacked R factors, up a tree."""
    rows, width = x.rank - 2, x.shape[-1]
    axes = strategy.operands[0].dims[rows]
    x = emit.mask_padding(x, rows, axes, sig.operands[0].shape[rows], 0)
    (q, r), rotations, stand_in = emit.ops("qr", x), [], [x]
    for axis in reversed(prime_axes(axes)):
        stack = emit.op("all_gather", r, dim=rows, axes=(axis,))
        rotation, r = emit.ops("qr", stack)
        rotations.append(emit.dynamic_slice_dim(rotation, rows, emit.offset((axis,), width), width))
        stand_in.append(emit.slice_dim(stack, rows, width, stack.shape[rows]))
    # Householder's signs stay the same when rows below the top square are rotated among themselves. So the first
    # device finds the signs of the unsharded R from its own rows and the R factors of all the others.
    _, signed = emit.ops("qr", emit.concatenate(stand_in, rows))
    differs = emit.op("xor", _negative_diagonal(emit, signed), _negative_diagonal(emit, r))
    differs = emit.op("and", differs, emit.compare("EQ", emit.axis_index(axes), 0))
    flips = emit.op("all_reduce", differs, axes=axes, reduction="max")

    def flipped(matrix: Local, dim: int) -> Local:
        return emit.select(emit.broadcast(flips, matrix.shape, (*range(rows), dim)), emit.op("negate", matrix), matrix)

    rotation = flipped(rotations.pop(), rows + 1)
    while rotations:
        rotation = _matmul(emit, rotations.pop(), rotation)
    return [_matmul(emit, q, rotation), flipped(r, rows)]


class _QR(FactorExpander):
    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        """Rows stay split only while each block is at least square; a flatter one is no larger than its R."""
        shape = sig.operands[0].shape
        found = super().strategies(sig, mesh, operands, results)
        return [s for s in found if s.operands[0].local_shape(shape)[-2] >= min(shape[-2:])]

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        """The tree does extra work, so splitting the rows earns no FLOPs: it has to win on bytes."""
        flops, traffic = super().price(sig, strategy)
        return Price(flops * strategy.operands[0].counts[-2], traffic)


register(
    FactorExpander(
        "cholesky",
        _cholesky_type,
        cholesky,
        rule=batch_rule,
        flops=lambda sig: sig.results[0].size * sig.results[0].shape[-1] / 3,
        doc="Batch dimensions may be sharded. Sends nothing.",
    )
)
register(
    FactorExpander(
        "triangular_solve",
        _solve_type,
        triangular_solve,
        rule=_solve_rule,
        flops=lambda sig: sig.results[0].size * sig.operands[0].shape[-1],
        doc="Batch dimensions and the right-hand sides may be sharded. Sends nothing.",
    )
)
register(
    _QR(
        "qr",
        _qr_type,
        qr,
        rule=_qr_rule,
        expand_moves=_expand_tall_qr,
        flops=lambda sig: 4 * sig.operands[0].size * sig.results[0].shape[-1],
        doc="Batch dimensions may be sharded, and the rows of a tall matrix. Then R factors travel up a tree, "
        "and one flag for each column restores the signs of the unsharded result.",
    )
)
