"""Elementwise ops. Operands take PyTorch's dtypes first, so NumPy's promotion never applies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dtensor import nn
from dtensor.frontends.numpy import Tracer
from dtensor.frontends.numpy.arithmetic import FORMULAS
from dtensor.frontends.numpy.operands import Tensor, elementwise, lift
from dtensor.frontends.torch.rules.table import lowers, wide
from dtensor.frontends.torch.tensors import meta_tensor, numpy_dtype
from layouts import TensorType
from layouts.types import DType, kind_of

Formula = Callable[..., Tensor]


def operand(x: Tensor, dtype: DType) -> Tensor:
    """A Python number that the dtype cannot hold wraps round, as in PyTorch."""
    with np.errstate(over="ignore"):
        return lift(x if isinstance(x, Tracer) else np.asarray(x).astype(dtype), dtype)


def _op(kind: str) -> Formula:
    return functools.partial(elementwise, kind)


def _exact(formula: Formula, out: TensorType, *operands: Tensor) -> Tensor:
    return formula(*[operand(x, out.dtype) for x in operands])


def _rounded(formula: Formula, out: TensorType, *operands: Tensor) -> Tensor:
    return formula(*[wide(x, out.dtype) for x in operands])


def _arithmetic(formula: Formula, out: TensorType, *operands: Tensor) -> Tensor:
    """One op rounds correctly in the result's dtype, unless an operand has to be rounded to enter it."""
    fits = kind_of(out.dtype) != "f" or all(isinstance(x, Tracer) and x.dtype == out.dtype for x in operands)
    return (_exact if fits else _rounded)(formula, out, *operands)


def promoted(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    dtype = numpy_dtype(torch.result_type(*[meta_tensor(z.type) if isinstance(z, Tracer) else z for z in (x, y)]))
    return operand(x, dtype), operand(y, dtype)


def _promoted(formula: Formula, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    return formula(*promoted(x, y))


def _as_given(formula: Formula, out: TensorType, *operands: Tensor) -> Tensor:
    return formula(*operands)


def _numpy(names: str) -> dict[str, Formula]:
    return {name: getattr(np, name) for name in names.split()}


def _ops(kinds: str) -> dict[str, Formula]:
    return {kind: _op(kind) for kind in kinds.split()}


_FORMULAS: dict[Callable[..., Tensor], dict[str, Any]] = {
    _exact: _numpy("maximum minimum fmax fmin floor ceil trunc bitwise_and bitwise_or bitwise_xor copysign nextafter")
    | {
        "neg": np.negative, "relu": nn.relu, "bitwise_not": np.invert, "__and__": np.bitwise_and,
        "__or__": np.bitwise_or, "__xor__": np.bitwise_xor, "bitwise_left_shift": np.left_shift,
        "__lshift__": np.left_shift, "bitwise_right_shift": np.right_shift, "__rshift__": np.right_shift,
        "round.default": lambda x: np.rint(x) if kind_of(x.dtype) == "f" else x,
        "sign": lambda x: x if x.dtype == bool else np.where(x != x, 0, np.sign(x)),
        "_conj": np.conjugate, "conj_physical": np.conjugate, "_conj_physical": np.conjugate,
    },
    _rounded: _numpy("exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh reciprocal hypot logaddexp")
    | _ops("acos acosh asin asinh atan atanh atan2 erf erfc rsqrt lgamma")
    | {"erfinv": _op("erf_inv"), "sigmoid": _op("logistic"), "silu": nn.silu, "digamma": FORMULAS["psi"]},
    _arithmetic: {"mul": np.multiply, "floor_divide": np.floor_divide},
    _promoted: _numpy("fmod remainder") | {
        "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
        "ge": np.greater_equal,
    },
    _as_given: _numpy("abs isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not")
    | {"angle": lambda x: np.angle(x if kind_of(x.dtype) == "c" else np.where(x == 0, 0, x))}
    | {"complex": _op("complex"), "polar": lambda r, t: elementwise("complex", r * np.cos(t), r * np.sin(t))},
}  # fmt: skip
for _convention, _formulas in _FORMULAS.items():
    for _name, _formula in _formulas.items():
        lowers(_name)(functools.partial(_convention, _formula))


def _sum(ufunc: np.ufunc, out: TensorType, x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    if alpha == 1:
        return _arithmetic(ufunc, out, x, y)
    return _arithmetic(lambda a, b, scale: ufunc(a, b * scale), out, x, y, alpha)


lowers("add")(functools.partial(_sum, np.add))
lowers("sub")(functools.partial(_sum, np.subtract))
lowers("rsub")(lambda out, x, y, alpha=1: _sum(np.subtract, out, y, x, alpha))
lowers("where.self")(lambda out, mask, x, y: _exact(functools.partial(np.where, mask), out, x, y))
lowers("masked_fill")(lambda out, x, mask, fill: np.where(mask, operand(fill, out.dtype), x))
lowers("gelu")(lambda out, x, approximate="none": nn.gelu(x, approximate == "tanh"))
lowers("leaky_relu")(lambda out, x, slope: nn.leaky_relu(x, slope))


@lowers("polygamma")
def _polygamma(out: TensorType, order: int, x: Tensor) -> Tensor:
    return _rounded(_op("polygamma"), out, order, x)


@lowers("div")
def _divide(out: TensorType, x: Tensor, y: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return _arithmetic(lambda a, b: np.trunc(elementwise("divide", a, b)), out, x, y)
    return _arithmetic(np.floor_divide if rounding_mode else np.divide, out, x, y)


@lowers("pow")
def _power(out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if not isinstance(y, Tracer) and y in (1, 2, 3):
        return _rounded(lambda a: functools.reduce(np.multiply, [a] * int(y)), out, x)
    if not isinstance(y, Tracer) and y in (0.5, -0.5):
        return _rounded(_op("sqrt" if y > 0 else "rsqrt"), out, x)
    return _rounded(_op("power"), out, x, y)


@lowers("clamp hardtanh")
def _clamp(out: TensorType, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    x = lift(x, out.dtype)
    x = x if low is None else np.maximum(x, operand(low, out.dtype))
    return x if high is None else np.minimum(x, operand(high, out.dtype))


lowers("clamp_min")(lambda out, x, low: _clamp(out, x, low, None))
lowers("clamp_max")(lambda out, x, high: _clamp(out, x, None, high))


@lowers("elu")
def _elu(out: TensorType, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = wide(x, out.dtype)
    return scale * np.where(x > 0, x, alpha * np.expm1(x * input_scale))


@lowers("round.decimals")
def _round(out: TensorType, x: Tensor, decimals: int) -> Tensor:
    x, scale = wide(x, out.dtype), math.pow(10, abs(decimals))
    return np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale
