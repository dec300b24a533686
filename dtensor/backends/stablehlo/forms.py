"""The StableHLO or CHLO op for each of ours that has one, in MLIR's generic form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from dtensor.backends.stablehlo.syntax import dense, flag, int64, int_array, int_rows, quoted, type_text
from dtensor.frontends.stablehlo.tensor_ops import GATHER_NAMES, SCATTER_NAMES
from expanders.core.body import Body
from expanders.core.signature import Signature
from expanders.linalg.lapack import PREFIXES
from layouts import DTensorError, Shape, TensorType
from layouts.types import kind_of


class Form(NamedTuple):
    attrs: dict[str, str]
    bodies: tuple[Body, ...] = ()
    name: str = ""  # if it is not that of the op's kind


FormWriter = Callable[..., Form]
FORMS: dict[str, FormWriter] = {}
"""By op kind: from the signature and its attributes to the form."""

_CHLO = (
    "acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf is_neg_inf is_pos_inf "
    "lgamma next_after polygamma sinh square top_k zeta"
)
_STABLEHLO = (
    "abs add and atan2 bitcast_convert case cbrt ceil clamp complex convert cosine count_leading_zeros divide "
    "dynamic_update_slice exponential exponential_minus_one floor imag is_finite log log_plus_one logistic maximum "
    "minimum multiply negate not or partition_id popcnt power real remainder reshape round_nearest_afz "
    "round_nearest_even rsqrt select shift_left shift_right_arithmetic shift_right_logical sign sine sqrt subtract "
    "tan tanh while xor"
)
_NAMES = {kind: f"chlo.{kind}" for kind in _CHLO.split()} | {kind: f"stablehlo.{kind}" for kind in _STABLEHLO.split()}


def form_of(sig: Signature) -> Form:
    if sig.kind in FORMS:
        form = FORMS[sig.kind](sig, **sig.attrs)
        return form._replace(name=form.name or _NAMES.get(sig.kind) or f"stablehlo.{sig.kind}")
    if sig.kind in _NAMES:
        return Form({}, name=_NAMES[sig.kind])
    raise DTensorError(
        f"StableHLO has no op for {sig}", 'Run the program on the "local" or "mpi" engine, or write it with other ops.'
    )


def writes(kind: str) -> Callable[[FormWriter], FormWriter]:
    return lambda writer: FORMS.setdefault(kind, writer)


def _custom_call(target: str) -> Form:
    return Form({"call_target_name": quoted(target)}, name="stablehlo.custom_call")


def _arrays(**values: Shape) -> dict[str, str]:
    return {name: int_array(value) for name, value in values.items()}


def _struct(name: str, **fields: Shape | int) -> str:
    entries = (f"{key} = {list(value) if isinstance(value, tuple) else value}" for key, value in fields.items())
    return f"#stablehlo.{name}<{', '.join(entry for entry in entries if not entry.endswith('[]'))}>"


def _precision(precision: tuple[str, ...] | None) -> dict[str, str]:
    levels = ", ".join(f"#stablehlo<precision {level}>" for level in precision or ())
    return {"precision_config": f"[{levels}]"} if levels else {}


FORMS |= {
    "broadcast_in_dim": lambda sig, shape, dims: Form(_arrays(broadcast_dimensions=dims)),
    "cholesky": lambda sig, lower: Form({"lower": flag(lower)}),
    "concatenate": lambda sig, dim: Form({"dimension": int64(dim)}),
    "constant": lambda sig, value: Form({"value": f"{dense(value.array)} : {type_text(value.type)}"}),
    "dynamic_slice": lambda sig, sizes: Form(_arrays(slice_sizes=sizes)),
    "iota": lambda sig, shape, dim, dtype: Form({"iota_dimension": int64(dim)}),
    "reduce": lambda sig, dims, body: Form(_arrays(dimensions=dims), (body,)),
    "reduce_precision": lambda sig, **bits: Form({name: f"{count} : i32" for name, count in bits.items()}),
    "reverse": lambda sig, dims: Form(_arrays(dimensions=dims)),
    "slice": lambda sig, start, limit, strides: Form(
        _arrays(start_indices=start, limit_indices=limit, strides=strides)
    ),
    "sort": lambda sig, dim, body: Form({"dimension": int64(dim), "is_stable": "true"}, (body,)),
    "top_k": lambda sig, k: Form({"k": int64(k)}),
    "transpose": lambda sig, perm: Form(_arrays(permutation=perm)),
    # XLA expands these two itself, on every backend.
    "householder_factor": lambda sig: _custom_call("Qr"),
    "householder_product": lambda sig: _custom_call("ProductOfElementaryHouseholderReflectors"),
}


@writes("compare")
def _compare(sig: Signature, direction: str, total_order: bool) -> Form:
    attrs = {"comparison_direction": f"#stablehlo<comparison_direction {direction}>"}
    if total_order and kind_of(sig.operands[0].dtype) == "f":
        attrs["compare_type"] = "#stablehlo<comparison_type TOTALORDER>"
    return Form(attrs)


@writes("pad")
def _pad(sig: Signature, low: Shape, high: Shape, interior: Shape) -> Form:
    return Form(_arrays(edge_padding_low=low, edge_padding_high=high, interior_padding=interior))


@writes("dot_general")
def _dot_general(sig: Signature, batch: tuple[Shape, Shape], contract: tuple[Shape, Shape], **attrs: Any) -> Form:
    numbers = _struct(
        "dot",
        lhs_batching_dimensions=batch[0],
        rhs_batching_dimensions=batch[1],
        lhs_contracting_dimensions=contract[0],
        rhs_contracting_dimensions=contract[1],
    )
    return Form({"dot_dimension_numbers": numbers, **_precision(attrs.get("precision"))})


def _index_numbers(sig: Signature, names: dict[str, str]) -> str:
    fields = {theirs: sig.attrs[ours] for ours, theirs in names.items()}
    return _struct(sig.kind, **fields, index_vector_dim=sig.attrs["index_vector_dim"])


@writes("gather")
def _gather(sig: Signature, slice_sizes: Shape, **_: Any) -> Form:
    return Form({"dimension_numbers": _index_numbers(sig, GATHER_NAMES), **_arrays(slice_sizes=slice_sizes)})


@writes("scatter")
def _scatter(sig: Signature, body: Body, **_: Any) -> Form:
    return Form({"scatter_dimension_numbers": _index_numbers(sig, SCATTER_NAMES)}, (body,))


@writes("convolution")
def _convolution(sig: Signature, **attrs: Any) -> Form:
    def labels(name: str, first: str) -> str:
        dims = attrs[name]
        letters = [*first, *map(str, range(len(dims) - 2))]
        return f"[{', '.join(letters[dims.index(d)] for d in range(len(dims)))}]"

    numbers = f"{labels('x_dims', 'bf')}x{labels('w_dims', 'oi')}->{labels('out_dims', 'bf')}"
    reversal = {"window_reversal": f"array<i1: {', '.join(map(flag, attrs['reverse']))}>"}
    return Form(
        {
            "dimension_numbers": f"#stablehlo.conv<{numbers}>",
            "padding": int_rows(attrs["padding"]),
            "feature_group_count": int64(attrs["feature_groups"]),
            "batch_group_count": int64(attrs["batch_groups"]),
            **_arrays(window_strides=attrs["strides"]),
            **_arrays(lhs_dilation=attrs["x_dilation"], rhs_dilation=attrs["w_dilation"]),
            **(reversal if any(attrs["reverse"]) else {}),
            **_precision(attrs.get("precision")),
        }
    )


def _window(window: Shape, strides: Shape, padding: Any) -> dict[str, str]:
    return {**_arrays(window_dimensions=window, window_strides=strides), "padding": int_rows(padding)}


@writes("reduce_window")
def _reduce_window(sig: Signature, body: Body, base_dilation: Shape, window_dilation: Shape, **window: Any) -> Form:
    return Form(_window(**window) | _arrays(base_dilations=base_dilation, window_dilations=window_dilation), (body,))


@writes("select_and_scatter")
def _select_and_scatter(sig: Signature, select: Body, scatter: Body, **window: Any) -> Form:
    return Form(_window(**window), (select, scatter))


@writes("fft")
def _fft(sig: Signature, mode: str, lengths: Shape, **_: Any) -> Form:
    return Form({"fft_type": f"#stablehlo<fft_type {mode.upper()}>", **_arrays(fft_length=lengths)})


@writes("triangular_solve")
def _triangular_solve(sig: Signature, left: bool, lower: bool, unit_diagonal: bool, transpose: str) -> Form:
    flags = {"left_side": flag(left), "lower": flag(lower), "unit_diagonal": flag(unit_diagonal)}
    return Form({**flags, "transpose_a": f"#stablehlo<transpose {transpose}>"})


@writes("lapack")
def _lapack(sig: Signature, routine: str, **options: str) -> Form:
    """The call that jaxlib has for CPUs. It takes matrices in column-major order."""
    batch = list(reversed(range(sig.results[-1].rank)))

    def orders(types: tuple[TensorType, ...]) -> str:
        minor_first = ([*range(len(batch), t.rank), *batch] for t in types)
        return "[" + ", ".join(f"dense<{order or ''}> : tensor<{len(order)}xindex>" for order in minor_first) + "]"

    form = _custom_call(f"lapack_{PREFIXES[sig.operands[0].dtype]}{routine}_ffi")
    config = ", ".join(f"{name} = {ord(letter)} : ui8" for name, letter in options.items())
    layouts = {"operand_layouts": orders(sig.operands), "result_layouts": orders(sig.results)}
    return form._replace(attrs=form.attrs | {"api_version": "4 : i32", "backend_config": f"{{{config}}}", **layouts})


@writes("rng_bit_generator")
def _rng_bit_generator(sig: Signature, algorithm: str, **_: Any) -> Form:
    return Form({"rng_algorithm": f"#stablehlo<rng_algorithm {algorithm}>"})
