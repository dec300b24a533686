"""Peephole rewrites that `simplify` tries on each op as it is rebuilt. One module per op family."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from expanders.core.body import Body
from expanders.core.signature import Signature
from expanders.kernels.reducing import identity_of
from layouts import Array

Idiom = Callable[[Builder, Signature, Sequence[Value]], Sequence[Value] | None]
IDIOMS: dict[str, list[Idiom]] = {}


def idiom(*kinds: str, first: bool = False) -> Callable[[Idiom], Idiom]:
    """Register a rewrite. Its operands are already simplified, and what it builds is simplified in turn.

    It returns the op's results, or None to leave the op alone. With `first`, it is tried before other modules' own.
    """

    def add(rewrite: Idiom) -> Idiom:
        for kind in kinds:
            rewrites = IDIOMS.setdefault(kind, [])
            rewrites.insert(0 if first else len(rewrites), rewrite)
        return rewrite

    return add


def splat(value: Value) -> Array | None:
    """The scalar that fills `value`, if it is a known one."""
    op = value.op
    if op and op.sig.kind == "broadcast_in_dim":
        op = op.operands[0].op
    if op and op.sig.kind == "constant" and op.sig.results[0].size == 1:
        scalar: Array = op.sig.attrs["value"].array.reshape(())
        return scalar
    return None


def is_identity(body: Body, value: Value) -> bool:
    """Whether `value` is filled with the scalar that `body` leaves everything unchanged by."""
    op = value.op
    if op and op.sig.kind == "broadcast_in_dim":
        op = op.operands[0].op
    if op is None or op.sig.kind != "constant":
        return False
    if body not in op.sig.memo:
        scalar, neutral = splat(value), identity_of(body)
        op.sig.memo[body] = scalar is not None and neutral is not None and bool(scalar == neutral)
    return bool(op.sig.memo[body])


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
