"""The custom calls that stand for ops of the op set. Any other is kept as an unknown op."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dtensor.frontends.stablehlo.dynamic import called_region
from dtensor.frontends.stablehlo.statement import LOWERINGS, Statement, keep, lowers
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from expanders.core.registry import EXPANDERS, find
from expanders.core.signature import require
from expanders.linalg.lapack import ROUTINES

_BUILT_IN = frozenset(EXPANDERS)  # a target is looked up only among the ops that users register
_CONFIGS = ("backend_config", "mhlo.backend_config", "mhlo.attributes")
_LAPACK = re.compile(r"(?:lapack_[sdcz]|cusolver_|hipsolver_)(potrf|trsm|geqrf|orgqr|ungqr)_ffi")
_KEPT_LAPACK = re.compile(rf"lapack_[sdcz]({'|'.join(ROUTINES)})_ffi")


def target(s: Statement) -> str:
    """The name that a custom call calls, or ""."""
    return str(s.words[0] if s.words else s.attrs.get("call_target_name", "")) if s.kind == "custom_call" else ""


def has_effects(s: Statement) -> bool:
    """As the op declares; a custom call that declares nothing has none, and any other op is assumed to."""
    if "has_side_effect" in s.attrs or "is_stateless" in s.attrs:
        return bool(s.attrs.get("has_side_effect", not s.attrs.get("is_stateless")))
    return s.kind != "custom_call"


@lowers("custom_call")
def _custom_call(builder: Builder, s: Statement) -> Sequence[Value] | Value:
    name = target(s)
    if shapes := s.ints("indices_of_shape_operands", default=()):
        s.results = [result.with_shape(s.sizes(i)) for result, i in zip(s.results, shapes, strict=True)]
        s.operands = [x for i, x in enumerate(s.operands) if i not in shapes]
    routine = _LAPACK.fullmatch(name)
    config = {k: v for key in _CONFIGS if isinstance(s.attrs.get(key), dict) for k, v in s.attrs[key].items()}
    if lowering := LOWERINGS.get(f"@{routine[1] if routine else name}"):
        s.attrs = s.attrs | config
        return lowering(builder, s)
    if kept := _KEPT_LAPACK.fullmatch(name):
        options = {option: chr(config[option]) for option in ROUTINES[kept[1]].options}
        results = list(builder.ops("lapack", *s.operands, routine=kept[1], **options))
        if options == {"mode": "N"}:  # singular vectors that are not computed may be declared in any shape
            results[2:4] = [builder.full(t.shape, 0, t.dtype) for t in s.results[2:4]]
        return results
    if name.startswith("mhlo.") and name[5:] in _BUILT_IN and EXPANDERS[name[5:]].is_elementwise:
        return builder.ops(name[5:], *s.operands)
    if name not in _BUILT_IN and find(name):
        return builder.ops(name, *s.operands, **config)
    return keep(builder, s, f"@{name}", has_effects(s))


@lowers("topk", "@mhlo.topk", "@TopK")
def _top_k(builder: Builder, s: Statement) -> Sequence[Value]:
    require(s.get("largest", default=True), "this top_k takes the smallest elements", "Negate its operand instead.")
    return builder.ops("top_k", *s.operands, k=s.integer("k", default=s.results[0].shape[-1]))


@lowers("@ApproxTopK", "@stablehlo.dynamic_approx_top_k")
def _approximate_top_k(builder: Builder, s: Statement) -> Sequence[Value]:
    """Exactly, as XLA does on all but TPUs."""
    values, dim = s.operands[: len(s.results)], s.integer("reduction_dim")
    s.regions = called_region(builder, s, [x for x in values for _ in range(2)])
    count = s.results[0].shape[dim]
    return [builder.slice_dim(x, dim, 0, count) for x in builder.ops("sort", *values, dim=dim, body=s.body())]


@lowers("@geqrf", "@Qr")
def _householder_factor(builder: Builder, s: Statement) -> Sequence[Value]:
    return builder.ops("householder_factor", *s.operands)


@lowers("@orgqr", "@ungqr", "@ProductOfElementaryHouseholderReflectors")
def _householder_product(builder: Builder, s: Statement) -> Value:
    return builder.op("householder_product", *s.operands)


@lowers("@potrf")
def _cholesky(builder: Builder, s: Statement) -> Sequence[Value]:
    """LAPACK leaves the other triangle as it was. Its status is 0 here: a failure is NaN already."""
    (x,) = s.operands
    lower = s.attrs["uplo"] == ord("L") if "uplo" in s.attrs else bool(s.get("lower"))
    rows, columns = (builder.iota(x.shape, x.rank - d, "int32") for d in (2, 1))
    factor = builder.op("cholesky", x, lower=lower)
    inside = builder.compare("GE" if lower else "LE", rows, columns)
    return [builder.select(inside, factor, x), builder.full(x.shape[:-2], 0, s.results[1].dtype)]


@lowers("@trsm")
def _triangular_solve(builder: Builder, s: Statement) -> Value:
    side, uplo, diag, trans = (chr(s.integer(name)) for name in ("side", "uplo", "diag", "trans_x"))
    a, b, *scale = s.operands
    return builder.op(
        "triangular_solve",
        a,
        builder.op("multiply", b, *scale) if scale else b,
        left=side == "L",
        lower=uplo == "L",
        unit_diagonal=diag == "U",
        transpose={"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[trans],
    )
