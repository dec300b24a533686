"""Says how far a pending reduction is carried: only while that can pay, and never into an infinity."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from dtensor.ir.ops import Value, sig_of
from dtensor.passes.planning.flow import Node
from dtensor.passes.rewriting.idioms import splat
from expanders.core.signature import Signature
from expanders.kernels.scalars import widen
from layouts.types import DTYPES, kind_of

SWELLING = 64  # what a broadcast swells this much costs next to nothing to reduce first
_SCALINGS = {"convolution", "divide", "dot_general", "multiply"}
_SHORT_RANGE = {dtype for name, dtype in DTYPES.items() if name.startswith("float") and dtype.itemsize < 4}
_LOGARITHMS = ("log", "log_plus_one")


_Roles = tuple[list[int], bool, bool]
"""The operands that stop a pending reduction; whether carrying one can pay here; whether several can meet."""


def where_pending_is_spent(nodes: Sequence[Node]) -> tuple[set[Value], set[Node]]:
    """The values past which a pending reduction does not go, and the sums where only two of them can pay.

    Putting a reduction off pays only if every user can carry it, to where the data shrinks or meets another.
    """
    spent: set[Value] = set()
    sums: set[Node] = set()
    is_finite = _infinite_values(nodes).isdisjoint
    for node in reversed(nodes):
        sig, operands = node.sig, node.operands
        if not operands:
            continue
        if sig.kind in _SCALINGS and not (splat(operands[1]) if sig.kind == "divide" else is_finite(operands)):
            # Times an infinity, parts that are zero or of both signs add up to NaN where their sum would not.
            spent.update(operands)
            continue
        stops, shrinks, joins = sig.memo.get(_roles) or _roles(sig)
        if not shrinks and spent.issuperset(node.results):
            if not joins:
                spent.update(operands)
                continue
            sums.add(node)
        for i in stops:
            spent.add(operands[i])
        if not joins and len(operands) == 2 and operands[0] is operands[1]:
            spent.add(operands[0])
    return spent, sums


def _infinite_values(nodes: Sequence[Node]) -> set[Value]:
    """Those in which the program itself puts infinities: logarithms, masks, and what is linear in them."""
    sources = set(filter(_makes_infinities, set(map(sig_of, nodes))))
    found: set[Value] = set()
    while sources:
        is_done = True
        for node in nodes:
            if node.sig in sources or (not found.isdisjoint(node.operands) and _passes_on(node, found)):
                is_done &= bool(node.op) or found.issuperset(node.results)  # a tie feeds nodes that come before it
                found.update(node.results)
        if is_done:
            break
    return found


def _makes_infinities(sig: Signature) -> bool:
    if sig.kind == "constant" and kind_of(sig.results[0].dtype) == "f":
        array = sig.attrs["value"].array
        return bool(np.isinf(widen(array)).any()) if array.ndim else math.isinf(array)
    return sig.kind in _LOGARITHMS


def _passes_on(node: Node, infinite: set[Value]) -> bool:
    sets = [range(len(node.operands))] if "layout" in node.sig.attrs else node.sig.expander.carriers(node.sig)
    return any(node.operands[i] in infinite for carriers in sets for i in carriers)


def _roles(sig: Signature) -> _Roles:
    kind, sets = sig.kind, tuple(sig.expander.carriers(sig))
    if kind == "broadcast_in_dim" and sig.results[0].size >= SWELLING * sig.operands[0].size:
        sets = ()
    elif kind in _SCALINGS and sig.results[0].dtype in _SHORT_RANGE:
        sets = ()  # parts that cancel are far larger than their sum, and scaling a float16 loss would overflow them
    only_relabels = sig.expander.is_elementwise or kind in ("reshape", "transpose", "broadcast_in_dim")
    roles = sig.memo[_roles] = _roles_of(sets, len(sig.operands), only_relabels)
    return roles


@functools.cache
def _roles_of(sets: tuple[tuple[int, ...], ...], count: int, only_relabels: bool) -> _Roles:
    carriers = {i for operands in sets for i in operands}
    stops = [i for i in range(count) if i not in carriers]
    return stops, bool(carriers) and not only_relabels, any(len(operands) > 1 for operands in sets)
