"""The expander of values that share one layout: annotations, loop carries, branch results."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from expanders.core.expander import Expander, ManyOptions, Price, Strategy
from expanders.core.options import NO_CHOICES, Options, assignments, join, uncontested_axes
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter
from layouts import Layout, Mesh
from layouts.mesh import disjoint, merged


class SameLayout(Expander):
    """All operands and results take one layout. It agrees with the attribute `layout`, if there is one.

    With the attribute `may_be_partial`, a pending reduction can pass through.
    """

    def has_rule(self, sig: Signature) -> bool:
        return True

    def compute_layout_forward(self, sig: Signature, mesh: Mesh, operands: ManyOptions) -> ManyOptions:
        return (_allowed(sig, mesh, operands),) * len(sig.results)

    def compute_layout_backward(
        self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions
    ) -> ManyOptions:
        return (_allowed(sig, mesh, operands + results),) * len(operands)

    def steady_axes(self, sig: Signature, options: ManyOptions) -> int:
        fixed: Layout | None = sig.attrs.get("layout")
        if not fixed or fixed.open:
            return 0
        return uncontested_axes(functools.reduce(join, options, Options.exactly(fixed)).dims, fixed.bits)

    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        fixed: Layout | None = sig.attrs.get("layout")
        if fixed is None:
            layouts = _allowed(sig, mesh, operands + results).layouts()
            if sig.attrs.get("may_be_partial"):
                layouts += dict.fromkeys(layout for options in operands for layout in options.pending)
        else:
            layouts = _completions(fixed, _allowed(sig, mesh, operands + results)) if fixed.open else [fixed]
        return [Strategy((layout,) * len(operands), (layout,) * len(results)) for layout in layouts]

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        return Price(0)

    def carriers(self, sig: Signature) -> Sequence[tuple[int, ...]]:
        fixed: Layout | None = sig.attrs.get("layout")
        may_be_partial = fixed.partial if fixed else sig.attrs.get("may_be_partial")
        return [tuple(range(len(sig.operands)))] if may_be_partial else []

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        return operands


def _allowed(sig: Signature, mesh: Mesh, options: ManyOptions) -> Options:
    fixed: Layout | None = sig.attrs.get("layout")
    if fixed and not fixed.open:
        return Options.exactly(fixed)
    proposed = functools.reduce(join, options, Options.none(mesh, (sig.operands + sig.results)[0].rank))
    if fixed is None:
        return proposed
    dims = (
        frozenset(axes for axes in proposed.dims[d] if axes[: len(own)] == own) if d in fixed.open else NO_CHOICES
        for d, own in enumerate(fixed.dims)
    )
    return join(Options.exactly(fixed), Options.of(mesh, dims))


def _completions(fixed: Layout, allowed: Options) -> list[Layout]:
    """Each way to extend the open dimensions of `fixed`."""
    taken = fixed.axes + fixed.partial + fixed.replicated
    tails = (
        frozenset(axes[len(own) :] for axes in choices) for own, choices in zip(fixed.dims, allowed.dims, strict=True)
    )
    return [
        Layout.of(
            fixed.mesh,
            tuple(merged(a + b) for a, b in zip(fixed.dims, more, strict=True)),
            fixed.partial,
            fixed.reduction,
        )
        for more in assignments(tuple(tails))
        if disjoint(sum(more, ()), taken)
    ]
