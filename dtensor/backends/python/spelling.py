"""Ops as the NumPy that a person would write, wherever that is just what the op's kernel does.

A speller returns None to leave an op to its named kernel. Broadcasts are left to NumPy where it can, so an
operand's term may be thinner than its value; `widest` gives the full shape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dtensor.backends.python.constants import is_native, number_source, scalar_type
from dtensor.backends.python.terms import ATOM, UNARY, Term, call, form, infix, listed, prefix
from expanders.contraction import free_dims
from expanders.core.signature import Signature
from expanders.kernels.reducing import identity_of
from layouts import Shape

Speller = Callable[..., Term | None]

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|", "xor": "^"}
_PREFIXES = {"negate": "-", "not": "~"}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_UFUNCS = {
    "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh", "atan": "arctan", "atanh": "arctanh",
    "cosine": "cos", "exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p", "sine": "sin",
    "round_nearest_even": "rint", "is_finite": "isfinite", "is_inf": "isinf", "negate": "negative", "not": "invert",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
} | {
    name: name
    for name in ("abs", "add", "ceil", "conj", "cosh", "divide", "floor", "log", "maximum", "minimum", "multiply",
                 "power", "sinh", "sqrt", "square", "subtract", "tan", "tanh")
}  # fmt: skip
_REDUCERS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "or": "any", "and": "all"}
# `x @ w` multiplies a stack's matrices in turn. Unless they are tall, or few and `w` is small, it pays to join them.
_TALL, _FEW, _SMALL_BYTES = 1024, 8, 1 << 16


def spell(sig: Signature, operands: Sequence[Term]) -> Term | None:
    if sig.kind in _VIEWS:
        return _VIEWS[sig.kind](sig, *operands)
    speller = _ufunc if sig.kind in _UFUNCS else _ARITHMETIC.get(sig.kind)
    if speller and all(is_native(t.dtype) for t in (*sig.operands, *sig.results)):
        return speller(sig, *operands)
    return None


def widest(x: Term, shape: Shape) -> Term:
    return x if x.shape == shape else _typed(call("np.broadcast_to", x, str(shape)), x, shape)


def _typed(term: Term, like: Term, shape: Sequence[int]) -> Term:
    term.shape, term.dtype = tuple(shape), like.dtype
    return term


def _fresh(term: Term, sig: Signature, shape: Shape | None = None) -> Term:
    term.shape, term.dtype = sig.results[0].shape if shape is None else shape, sig.results[0].dtype
    term.is_fresh = True
    return term


def _elementwise(term: Term, sig: Signature, *operands: Term) -> Term:
    shapes = {x.shape for x in operands if x.shape}
    return _fresh(term, sig, shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))


def _plain(*operands: Term) -> list[Term]:
    """Known numbers as Python literals, so long as another operand is left to give the dtype."""
    plain = list(operands)
    for i, x in enumerate(operands):
        has_partner = any(y.scalar is None or j > i for j, y in enumerate(operands) if j != i)
        if x.scalar is not None and has_partner and (text := number_source(x.scalar)):
            plain[i] = form("{}", text, level=UNARY if text[0] == "-" else ATOM)
    return plain


def _ufunc(sig: Signature, *operands: Term) -> Term | None:
    if sig.kind in ("divide", "power") and sig.results[0].dtype.kind in "iu":
        return None
    function, symbol, args = f"np.{_UFUNCS[sig.kind]}", _OPERATORS.get(sig.kind), _plain(*operands)
    if symbol:
        term = infix(symbol, *args)
    else:
        term = prefix(_PREFIXES[sig.kind], *args) if sig.kind in _PREFIXES else call(function, *args)
    _elementwise(term, sig, *operands)
    for x in operands:
        if x.shape == term.shape and x.dtype == term.dtype and x not in term.updates:
            augmented = symbol and x is args[0] and form("{} {}= {}", x, symbol, args[1])
            term.updates[x] = augmented or call(function, *args, form("out={}", x))
    return term


def _compare(sig: Signature, x: Term, y: Term) -> Term | None:
    if sig.attrs["total_order"]:
        return None
    return _elementwise(infix(_COMPARISONS[sig.attrs["direction"]], *_plain(x, y)), sig, x, y)


def _select(sig: Signature, pick: Term, x: Term, y: Term) -> Term:
    return _elementwise(call("np.where", pick, *_plain(x, y)), sig, pick, x, y)


def _rsqrt(sig: Signature, x: Term) -> Term:
    return _elementwise(infix("/", form("1"), call("np.sqrt", x)), sig, x)


def _convert(sig: Signature, x: Term) -> Term | None:
    source, target = sig.operands[0].dtype, sig.results[0].dtype
    if (source.kind == "c" and target.kind != "c") or (source.kind == "f" and target.kind in "iu"):
        return None
    return _elementwise(form("{}.astype({})", x, scalar_type(target)), sig, x)


def _reduce(sig: Signature, x: Term, *others: Term) -> Term | None:
    body, dims, (whole, *_) = sig.attrs["body"], sig.attrs["dims"], sig.operands
    method, init = _REDUCERS.get(body.simple), others[0].scalar
    if not method or init is None or init != identity_of(body) or not whole.size or not dims:
        return None
    if method in ("any", "all") and whole.dtype.kind != "b":
        return None
    words = [f"axis={dims[0] if len(dims) == 1 else dims}"] * (len(dims) < whole.rank)
    words += [f"dtype={scalar_type(whole.dtype)}"] * (method in ("sum", "prod") and whole.dtype.kind in "biu")
    return _fresh(form("{}.{}({})", widest(x, whole.shape), method, listed(words)), sig)


def _dot(sig: Signature, x: Term, y: Term) -> Term | None:
    (left, right), (result,) = sig.operands, sig.results
    batch, contract = sig.attrs["batch"], sig.attrs["contract"]
    if not left.dtype == right.dtype == result.dtype or result.dtype.kind not in "fc":
        return None
    rows, columns = free_dims(left.rank, batch[0], contract[0]), free_dims(right.rank, batch[1], contract[1])
    row_groups = [rows]
    if not batch[0] and len(rows) > 1:
        *stack, height = (left.shape[d] for d in rows)
        if height >= _TALL or (math.prod(stack) <= _FEW and right.nbytes <= _SMALL_BYTES):
            row_groups = [(d,) for d in rows]
    has_vector = not batch[0] and len(row_groups) == 1
    left_groups = [*([d] for d in batch[0]), *(row_groups if rows or not has_vector else ()), contract[0]]
    right_groups = [*([d] for d in batch[1]), contract[1], *([columns] if columns or not has_vector else ())]
    x, y = _grouped(widest(x, left.shape), left_groups), _grouped(widest(y, right.shape), right_groups)
    product = _typed(infix("@", x, y), x, x.shape[:-1] + y.shape[len(batch[1]) + 1 :])
    return _fresh(_reshaped(product, result.shape), sig)


def _grouped(x: Term, groups: Sequence[Sequence[int]]) -> Term:
    """`x` with one dimension for each group of its own."""
    sizes = tuple(math.prod(x.shape[d] for d in group) for group in groups)
    return _reshaped(_transposed(x, [d for group in groups for d in group]), sizes)


def _transposed(x: Term, perm: Sequence[int]) -> Term:
    same = list(range(len(perm)))
    if list(perm) == same:
        return x
    if list(perm) == [*same[:-2], *same[:-3:-1]]:
        term = form("{}.T" if len(perm) == 2 else "{}.mT", x)
    else:
        term = form("{}.transpose{}", x, tuple(perm))
    return _typed(term, x, [x.shape[d] for d in perm])


def _reshaped(x: Term, shape: Shape) -> Term:
    if x.shape == shape:
        return x
    if x.shape and shape == (*x.shape, 1):
        return _typed(form("{}[..., None]", x), x, shape)
    return _typed(form("{}.reshape({})", x, ", ".join(map(str, shape)) or "()"), x, shape)


def _broadcast(sig: Signature, x: Term) -> Term:
    dims = sig.attrs["dims"][sig.operands[0].rank - len(x.shape) :]
    sizes = dict(zip(dims, x.shape, strict=True))
    ordered = _transposed(x, sorted(range(len(dims)), key=dims.__getitem__))
    rank = sig.results[0].rank
    return _reshaped(ordered, tuple(sizes.get(d, 1) for d in range(min(dims, default=rank), rank)))


def _iota(sig: Signature) -> Term | None:
    (result,), dim = sig.results, sig.attrs["dim"]
    if result.dtype.kind not in "iu" or result.dtype.itemsize < 4:
        return None
    size = result.shape[dim]
    row = _fresh(form("np.arange({}, dtype={})", size, scalar_type(result.dtype)), sig, (size,))
    return _reshaped(row, (size, *[1] * (result.rank - dim - 1)))


def sliced(x: Term, start: Sequence[int], limit: Sequence[int], strides: Sequence[int]) -> Term:
    ranges = [range(*bounds) for bounds in zip(start, limit, strides, strict=True)]
    words = [
        f"{r.start or ''}:{r.stop if r.stop < size else ''}{f':{r.step}' if r.step > 1 else ''}"
        for r, size in zip(ranges, x.shape, strict=True)
    ]
    return _typed(_indexed(x, words), x, [len(r) for r in ranges])


def _indexed(x: Term, words: list[str]) -> Term:
    needed = list(itertools.dropwhile(":".__eq__, reversed(words)))[::-1]
    return form("{}[{}]", x, ", ".join(needed)) if needed else x


def _relabelling(view: Callable[[Signature, Term], Term]) -> Speller:
    """A speller for an op that only picks elements, and so leaves a broadcast scalar as it is."""
    return lambda sig, x: view(sig, widest(x, sig.operands[0].shape)) if x.shape else x


def _reverse(sig: Signature, x: Term) -> Term:
    return _typed(_indexed(x, ["::-1" if d in sig.attrs["dims"] else ":" for d in range(len(x.shape))]), x, x.shape)


def _concatenate(sig: Signature, *operands: Term) -> Term:
    parts = [widest(x, t.shape) for x, t in zip(operands, sig.operands, strict=True)]
    return _fresh(form("np.concatenate([{}], axis={})", listed(parts), sig.attrs["dim"]), sig)


_VIEWS: dict[str, Speller] = {
    "relayout": lambda sig, x: x,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "concatenate": _concatenate,
    "reshape": _relabelling(lambda sig, x: _reshaped(x, sig.attrs["shape"])),
    "transpose": _relabelling(lambda sig, x: _transposed(x, sig.attrs["perm"])),
    "slice": _relabelling(lambda sig, x: sliced(x, **sig.attrs)),
    "reverse": _relabelling(_reverse),
}
_ARITHMETIC: dict[str, Speller] = {
    "compare": _compare,
    "select": _select,
    "rsqrt": _rsqrt,
    "convert": _convert,
    "reduce": _reduce,
    "dot_general": _dot,
}
