"""Matrix products, attention and linear algebra."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dtensor import nn
from dtensor.frontends.numpy import Tracer, active
from dtensor.frontends.numpy.creation import offsets_from_diagonal
from dtensor.frontends.numpy.operands import Tensor, emit, full, iota, lift
from dtensor.frontends.numpy.products import Term, contract
from dtensor.frontends.torch.calls import Unsupported
from dtensor.frontends.torch.rules.normalisation import safe_softmax
from dtensor.frontends.torch.rules.pointwise import operand
from dtensor.frontends.torch.rules.table import lowers, wide
from expanders.contraction import accumulator
from layouts import Shape, TensorType

lowers("matmul mv dot")(lambda out, x, y: lift(x, out.dtype) @ lift(y, out.dtype))
lowers("einsum")(lambda out, equation, xs, path=None: np.einsum(equation, *[lift(x, out.dtype) for x in xs]))


@lowers("linear")
def _linear(out: TensorType, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = np.inner(lift(x, out.dtype), lift(weight, out.dtype))
    return y if bias is None else y + lift(bias, out.dtype)


def _untransposed(x: Tensor, labels: Sequence[Hashable]) -> Term:
    value, labels = x.value, list(labels)
    while value.op and value.op.kind == "transpose":
        value, labels = value.op.operands[0], [labels[value.op.attrs["perm"].index(d)] for d in range(value.rank)]
    return Tracer(value), labels


def _merged_sizes(x: Tensor) -> Shape:
    """The dimensions that a reshape has just made the first of `x`, if there are several."""
    op = x.value.op
    before: Shape = op.operands[0].shape if op and op.kind == "reshape" else ()
    count = len(before) - x.ndim + 1
    return before[:count] if count > 1 and before[count:] == x.shape[1:] else ()


def _product(out: TensorType, x: Tensor, y: Tensor, bias: Tensor = None) -> Tensor:
    """mm or bmm, on the dimensions from before PyTorch folded them into one.

    Batch and heads, each over its own mesh axis, have no layout as one dimension.
    """
    batch = "b" * (out.rank - 2)
    terms = [_untransposed(x, f"{batch}ij"), _untransposed(y, f"{batch}jk")]
    sizes = {labels[0]: merged for z, labels in terms if (merged := _merged_sizes(z))}

    def unfolded(shape: Shape, labels: Sequence[Hashable]) -> tuple[Shape, list[Hashable]]:
        parts = [sizes.get(label, (n,)) for label, n in zip(labels, shape, strict=True)]
        return sum(parts, ()), [(label, i) for label, part in zip(labels, parts, strict=True) for i in range(len(part))]

    def unfold(z: Tensor, labels: Sequence[Hashable]) -> Term:
        shape, labels = unfolded(z.shape, labels)
        return lift(active().reshape(z.value, shape), out.dtype), labels

    result = contract([unfold(*term) for term in terms], unfolded(out.shape, f"{batch}ik")[1])
    if bias is not None and bias.ndim < 2 and "k" not in sizes:
        result, bias = result + lift(bias, out.dtype), None
    result = Tracer(active().reshape(result.value, out.shape))
    return result if bias is None else result + lift(bias, out.dtype)


lowers("mm bmm _int_mm", looks_back=True)(lambda out, x, y, *_: _product(out, x, y))


@lowers("addmm baddbmm", looks_back=True)
def _add_product(out: TensorType, bias: Tensor, x: Tensor, y: Tensor, *_: Any, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if alpha == beta == 1:
        return _product(out, x, y, bias)
    # The product may overflow a narrow float until it is scaled.
    scaled = _product(TensorType(out.shape, accumulator(out.dtype)), x, y) * wide(alpha, out.dtype)
    return scaled + wide(bias, out.dtype) * wide(beta, out.dtype) if beta else scaled


@lowers("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_product(out: TensorType, x: Tensor, y: Tensor, ends: Tensor, bias: Tensor = None, *_: Any) -> Tensor:
    """Rows sorted by expert. Shapes are static, so each expert multiplies every row, masked."""
    if ends is None or bias is not None or x.ndim != 2:
        raise Unsupported("with a bias, or a stack of matrices on the left")
    if y.ndim == 2:
        return np.einsum("ji,eik->ejk", x, _by_expert(y, ends))
    return np.einsum("eij,ejk->ik", _by_expert(x, ends), y)


def _by_expert(x: Tensor, ends: Tensor) -> Tensor:
    expert = np.searchsorted(ends, iota([len(x)]), "right")
    return np.where(nn.one_hot(expert, len(ends), bool, 0)[..., None], x, operand(0, x.dtype))


@lowers("transformers.grouped_mm_fallback_backward")
def _grouped_product_backward(out: Any, x: Tensor, y: Tensor, ends: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return _grouped_product(out, g, y.mT, ends), _grouped_product(out, x.T, g, ends)


@lowers("scaled_dot_product_attention")
def _attention(
    out: TensorType,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        return NotImplemented
    if enable_gqa:
        k, v = (np.repeat(z, q.shape[-3] // z.shape[-3], -3) for z in (k, v))
    q, k, v = map(functools.partial(wide, dtype=out.dtype), (q, k, v))
    scores = np.einsum("...id,...jd->...ij", q, k) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = np.where(offsets_from_diagonal(scores.shape) <= 0, scores, -np.inf)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + wide(mask, out.dtype)
    return (nn.softmax if mask is None else safe_softmax)(scores, -1) @ v


def _no_fault(out: Sequence[TensorType], result: Tensor) -> tuple[Tensor, Tensor]:
    """A singular matrix gives infinities or NaNs. The status is for checks, as a program that reads it is refused."""
    return result, full(out[1].shape, 0, out[1].dtype)


lowers("linalg_inv_ex")(lambda out, x, check_errors=False: _no_fault(out, np.linalg.inv(x)))
lowers("linalg_qr")(lambda out, x, mode: np.linalg.qr(x, mode))


@lowers("linalg_cholesky_ex")
def _cholesky(out: Any, x: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _no_fault(out, np.linalg.cholesky(x, upper=upper))


@lowers("linalg_solve_triangular")
def _solve_triangular(
    out: TensorType, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a, b = np.broadcast_to(a, (*out.shape[:-2], *a.shape[-2:])), np.broadcast_to(b, out.shape)
    options = {"left": left, "lower": not upper, "unit_diagonal": unitriangular, "transpose": "NO_TRANSPOSE"}
    return emit("triangular_solve", a, b, **options)
