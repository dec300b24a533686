"""The expander of elementwise ops, which are most of any graph.

All their arrays share one layout. So what the factor rule would work out for each op follows from the options
alone, and is worked out once for all kinds and shapes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from expanders.core.expander import ManyOptions, Price, Strategy
from expanders.core.factors import FactorExpander, Linearity, Rule
from expanders.core.options import Options, join, uncontested_axes
from expanders.core.signature import Signature
from expanders.core.template import Template
from layouts import Layout, Mesh
from layouts.layout import local_types

Linear = Callable[[Signature], Linearity]


def _rule(sig: Signature) -> Rule:
    assert isinstance(sig.expander, PointwiseExpander)
    operands, linear = tuple([tuple(range(x.rank)) for x in sig.operands]), sig.expander.linear
    return Rule(operands, (max(operands),), linear=linear(sig) if linear else ())


@dataclasses.dataclass(eq=False, kw_only=True)
class PointwiseExpander(FactorExpander):
    linear: Linear | None = None
    rule: Callable[[Signature], Rule] = _rule
    is_elementwise: bool = True

    def settled_options(self, sig: Signature, mesh: Mesh, options: ManyOptions) -> ManyOptions:
        return _pooled(options)

    def steady_axes(self, sig: Signature, options: ManyOptions) -> int:
        return uncontested_axes(_pooled(options)[-1].dims)

    def has_own_strategies(self) -> bool:
        return False

    def offers(
        self, sig: Signature, mesh: Mesh, options: ManyOptions, must_divide: bool, firm: int
    ) -> tuple[Sequence[Strategy], Sequence[Price]]:
        for x in options:
            if x.pending:
                return super().offers(sig, mesh, options, must_divide, firm)
        return _strategies(_pooled(options), firm), ()

    def carriers(self, sig: Signature) -> Sequence[tuple[int, ...]]:
        return [carriers for _, carriers in self.linear(sig)] if self.linear else ()

    def template(self, sig: Signature, strategy: Strategy) -> Template:
        template: Template | None = sig.memo.get(strategy)
        if template is None:
            operands = local_types(strategy.operands, sig.operands)
            result = strategy.results[0].local_type(sig.results[0])
            template = sig.memo[strategy] = Template.of(Signature(self, sig.attrs, operands, (result,)))
        return template


@functools.cache
def _pooled(options: ManyOptions) -> ManyOptions:
    """Each array gets the options of all."""
    pool = options[-1]
    for x in options:
        if x.dims:
            pool = join(pool, x)
    return tuple([pool if x.dims else x for x in options])


@functools.cache
def _strategies(pooled: ManyOptions, firm: int) -> tuple[Strategy, ...]:
    scalar, found = Layout.whole(pooled[-1].mesh, 0), []
    for layout in _layouts(pooled[-1], firm):
        found.append(Strategy(tuple([layout if x.dims else scalar for x in pooled[:-1]]), (layout,)))
    return tuple(found)


@functools.cache
def _layouts(options: Options, firm: int) -> list[Layout]:
    return [layout for layout in options.layouts() if not firm & ~layout.bits]
