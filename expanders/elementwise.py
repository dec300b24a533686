"""Elementwise ops. Operands have one shape, or are scalars."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from expanders.core.factors import FactorExpander, Linearity, Rule, linear_in
from expanders.core.pointwise import Linear, PointwiseExpander
from expanders.core.registry import register
from expanders.core.signature import Signature, require
from expanders.kernels import scalars, special
from expanders.kernels.scalars import Kernel, bit_width, widen, widened
from layouts import DTensorError, Shape, TensorType
from layouts.types import DTYPES, DType, kind_of

Infer = Callable[..., TensorType]
_KIND_NAMES = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "float", "c": "complex"}
_USE_A_COMPARISON = f"Use {', '.join(scalars.COMPARISONS)}."
_ANY, _NUMBER, _INEXACT, _INTEGER, _BITS = "biufc", "iufc", "fc", "iu", "biu"


def _common_shape(*operands: TensorType) -> Shape:
    shapes = {x.shape for x in operands if x.rank}
    require(len(shapes) <= 1, "the operands differ in shape", "Broadcast them to one shape first.")
    return shapes.pop() if shapes else ()


def _same_type(*operands: TensorType) -> TensorType:
    if operands.count(operands[0]) == len(operands):
        return operands[0]
    require(len({x.dtype for x in operands}) == 1, "the operands differ in dtype", "Convert them to one dtype.")
    return TensorType(_common_shape(*operands), operands[0].dtype)


def _takes(count: int, kinds: str, result: Callable[[DType], DType] | None = None) -> Infer:
    """The shape rule for `count` operands of one dtype, whose kind is among `kinds`."""
    wrong_count = f"it takes {count} operand{'s' * (count > 1)}"
    wrong_kind = f"it takes {' or '.join(_KIND_NAMES[kind] for kind in kinds)} elements"
    dtypes = {dtype for dtype in DTYPES.values() if kind_of(dtype) in kinds}

    def infer(*operands: TensorType) -> TensorType:
        if len(operands) != count or (common := _same_type(*operands)).dtype not in dtypes:
            require(len(operands) == count, wrong_count)
            raise DTensorError(wrong_kind, "Convert the operands first.")
        return common.with_dtype(result(common.dtype)) if result else common

    return infer


def _real_dtype(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if kind_of(dtype) == "c" else dtype


def _complex_dtype(dtype: DType) -> DType:
    require(dtype.itemsize >= 4, "the parts of a complex number are float32 or float64", "Convert them first.")
    return np.dtype(f"c{2 * dtype.itemsize}")


def _bool_dtype(dtype: DType) -> DType:
    return np.dtype(bool)


def define(kind: str, kernel: Kernel, infer: Infer = _same_type, linear: Linear | None = None) -> None:
    doc = f"Any layout{', and a partial value may stay partial' if linear else ''}. Sends nothing."
    register(PointwiseExpander(kind, infer, kernel, linear=linear, doc=doc))


def _passes(reduction: str, *sets: tuple[int, ...], kinds: str = _NUMBER) -> Linear:
    """For elements of `kinds`, a pending `reduction` passes through any one of these `sets` of operands."""
    linear = tuple((reduction, operands) for operands in sets)
    return lambda sig: linear if kind_of(sig.results[0].dtype) in kinds else ()


def _extremum(reduction: str, kinds: str) -> Linear:
    """Taking a replicated operand into every part does no harm, since max(y, y) is y."""
    return _passes(reduction, (0, 1), (0,), (1,), kinds=kinds)


def _convert_linearity(sig: Signature) -> Linearity:
    """Only a widening float cast: any other rounds or wraps each part, or lowers the reduction's precision."""
    source, target = sig.operands[0].dtype, sig.results[0].dtype
    if kind_of(source) not in _INEXACT or _real_dtype(target).itemsize < _real_dtype(source).itemsize:
        return ()
    if kind_of(target) == "c":
        return (("sum", (0,)),)
    return linear_in(0) if kind_of(source) == kind_of(target) and target.itemsize > source.itemsize else ()


def _compare_type(x: TensorType, y: TensorType, direction: str, total_order: bool) -> TensorType:
    require(direction in scalars.COMPARISONS, "the direction is unknown", _USE_A_COMPARISON)
    return _same_type(x, y).with_dtype(DTYPES["bool"])


def _select_type(pick: TensorType, x: TensorType, y: TensorType) -> TensorType:
    require(kind_of(pick.dtype) == "b", "the condition is not bool", "Compare it with zero first.")
    return _same_type(x, y).with_shape(_common_shape(pick, x, y))


def _reduce_precision_type(x: TensorType, exponent_bits: int, mantissa_bits: int) -> TensorType:
    require(exponent_bits >= 1 and mantissa_bits >= 0, "it needs at least 1 exponent bit and 0 mantissa bits")
    return _takes(1, "f")(x)


def _bitcast_type(x: TensorType, dtype: DType) -> TensorType:
    old, new = bit_width(x.dtype), bit_width(dtype)
    require(max(old, new) % min(old, new) == 0, "neither element's width divides the other's")
    if old < new:
        require(x.shape[-1:] == (new // old,), f"the last dimension must have size {new // old}")
        return TensorType(x.shape[:-1], dtype)
    return TensorType(x.shape if old == new else (*x.shape, old // new), dtype)


def _bitcast_rule(sig: Signature) -> Rule:
    shared = min(sig.operands[0].rank, sig.results[0].rank)
    x, result = (tuple(d if d < shared else None for d in range(t.rank)) for t in sig.operands + sig.results)
    return Rule((x,), (result,))


def _predicate(test: Kernel) -> Kernel:
    return lambda x: test(widen(x))


_PLAIN: dict[tuple[int, str], dict[str, Kernel]] = {
    (1, _INEXACT): {
        "acos": np.arccos, "acosh": np.arccosh, "asin": np.arcsin, "asinh": np.arcsinh, "atan": np.arctan,
        "atanh": np.arctanh, "cbrt": scalars.cbrt, "cosh": np.cosh, "cosine": np.cos, "exponential": np.exp,
        "exponential_minus_one": np.expm1, "log": np.log, "log_plus_one": np.log1p, "logistic": scalars.logistic,
        "rsqrt": lambda x: 1 / np.sqrt(x), "sine": np.sin, "sinh": np.sinh, "sqrt": np.sqrt, "tan": np.tan,
        "tanh": np.tanh,
    },
    (1, "f"): {
        "bessel_i1e": special.bessel_i1e, "ceil": np.ceil, "digamma": special.digamma, "erf": special.erf,
        "erf_inv": special.erf_inv, "erfc": special.erfc, "floor": np.floor, "lgamma": special.lgamma,
        "round_nearest_afz": scalars.round_away_from_zero, "round_nearest_even": np.rint,
    },
    (1, _NUMBER): {"sign": scalars.sign, "square": np.square},
    (1, _BITS): {"not": np.invert},
    (2, _INEXACT): {"atan2": scalars.atan2},
    (2, "f"): {"polygamma": special.polygamma, "zeta": special.zeta},
    (2, _NUMBER): {"power": scalars.power},
    (2, "iuf"): {"remainder": scalars.remainder},
    (2, _BITS): {"xor": np.bitwise_xor},
    (3, _ANY): {"clamp": scalars.clamp},
}  # fmt: skip
for (_count, _kinds), _kernels in _PLAIN.items():
    for _kind, _kernel in _kernels.items():
        define(_kind, widened(_kernel), _takes(_count, _kinds))

define("add", widened(np.add), _takes(2, _ANY), _passes("sum", (0, 1)))
define("subtract", widened(np.subtract), _takes(2, _NUMBER), _passes("sum", (0, 1)))
define("negate", widened(np.negative), _takes(1, _NUMBER), _passes("sum", (0,)))
define("multiply", widened(np.multiply), _takes(2, _ANY), _passes("sum", (0,), (1,)))
define("divide", widened(scalars.divide), _takes(2, _NUMBER), _passes("sum", (0,), kinds=_INEXACT))
define("maximum", widened(np.maximum), _takes(2, _ANY), _extremum("max", "biuf"))
define("minimum", widened(np.minimum), _takes(2, _ANY), _extremum("min", "biuf"))
define("or", widened(np.bitwise_or), _takes(2, _BITS), _extremum("max", "b"))
define("and", widened(np.bitwise_and), _takes(2, _BITS), _extremum("min", "b"))

define("abs", widened(np.abs), _takes(1, _NUMBER, _real_dtype))
define("real", widened(np.real), _takes(1, _INEXACT, _real_dtype), _passes("sum", (0,)))
define("imag", widened(np.imag), _takes(1, _INEXACT, _real_dtype), _passes("sum", (0,)))
define("conj", widened(np.conj), _takes(1, _INEXACT), _passes("sum", (0,)))
define("complex", scalars.make_complex, _takes(2, "f", _complex_dtype), _passes("sum", (0, 1)))

define("is_finite", _predicate(np.isfinite), _takes(1, _INEXACT, _bool_dtype))
define("is_inf", _predicate(np.isinf), _takes(1, _INEXACT, _bool_dtype))
define("is_pos_inf", _predicate(np.isposinf), _takes(1, "f", _bool_dtype))
define("is_neg_inf", _predicate(np.isneginf), _takes(1, "f", _bool_dtype))

# These depend on the width of the element, so they never widen it.
define("next_after", np.nextafter, _takes(2, "f"))
define("mulhi", scalars.multiply_high, _takes(2, _INTEGER))
define("shift_left", scalars.shift_left, _takes(2, _INTEGER))
define("shift_right_logical", scalars.shift_right_logical, _takes(2, _INTEGER))
define("shift_right_arithmetic", scalars.shift_right_arithmetic, _takes(2, _INTEGER))
define("popcnt", scalars.popcnt, _takes(1, _INTEGER))
define("count_leading_zeros", scalars.count_leading_zeros, _takes(1, _INTEGER))
define("reduce_precision", scalars.reduce_precision, _reduce_precision_type)

define("convert", scalars.convert, lambda x, dtype: x.with_dtype(dtype), _convert_linearity)
define("compare", scalars.compare, _compare_type)
define("select", np.where, _select_type, lambda sig: linear_in(1, 2))
register(
    FactorExpander(
        "bitcast_convert",
        _bitcast_type,
        scalars.bitcast_convert,
        rule=_bitcast_rule,
        doc="Any layout, but a last dimension that it adds or drops is whole. Sends nothing.",
    )
)
