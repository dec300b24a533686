"""Decides which calls are inlined. `simplify` does the copying."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Op
from expanders.core.signature import Signature
from layouts import DTensorError
from layouts.errors import did_you_mean


class Callee(NamedTuple):
    """What a call runs. `attrs` are the function's attributes, overridden by the call's."""

    body: Block
    attrs: Mapping[str, Any]
    stays: bool
    needs_casts: bool


class Inliner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._callees: dict[Signature, Callee] = {}

    def callee(self, call: Op) -> Callee:
        if call.regions:
            return _callee(call, call.regions[0], call.attrs)
        known = self._callees.get(call.sig)
        if known is None:
            name, functions = call.attrs["callee"], self.graph.functions
            if name not in functions:
                raise DTensorError(f"there is no function {name!r}", did_you_mean(name, functions), call.place)
            attrs = {**functions[name].attributes, **call.attrs}
            if name in self._not_clonable and self._uses[name] > 1:
                attrs["shared_body"] = True
            known = self._callees[call.sig] = _callee(call, functions[name].body, attrs)
        return known

    @functools.cached_property
    def _not_clonable(self) -> set[str]:
        """The functions that hold an op which may not be duplicated, or call one that does."""
        found: list[str] = []
        callers: dict[str, list[str]] = {}
        for name, function in self.graph.functions.items():
            for sig in {op.sig for op in function.body.walk()}:
                if sig.kind == "call":
                    callers.setdefault(sig.attrs["callee"], []).append(name)
                elif sig.expander.has_effects or not sig.expander.may_duplicate:
                    found.append(name)
        for name in found:
            found += callers.pop(name, ())
        return set(found)

    @functools.cached_property
    def _uses(self) -> Counter[str]:
        return Counter(op.attrs["callee"] for op in self.graph.ops if op.kind == "call" and not op.regions)


def _callee(call: Op, body: Block, attrs: Mapping[str, Any]) -> Callee:
    is_noinline = attrs.get("noinline") and not attrs.get("must_compile")
    stays = bool(is_noinline or attrs.get("partition_boundary") or attrs.get("shared_body"))
    declared = [x.type for x in (*body.args, *body.results)]
    return Callee(body, attrs, stays, declared != [*call.sig.operands, *call.sig.results])
