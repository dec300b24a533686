"""Turns options into each node's priced strategies, once per distinct signature."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from dtensor.ir.ops import Value
from dtensor.passes.expansion.accounting import written_bytes
from dtensor.passes.planning.columns import Candidates, candidates_of
from dtensor.passes.planning.costs import CostModel
from dtensor.passes.planning.firm import firm_axes
from dtensor.passes.planning.flow import Node
from dtensor.passes.planning.pending import where_pending_is_spent
from dtensor.passes.planning.spread import Spread
from dtensor.passes.speed import picked
from expanders.core.expander import ManyOptions, Price, Strategy
from expanders.core.options import Options
from expanders.core.signature import Signature
from layouts import DTensorError, Layout
from layouts.layout import local_types

FLOP_SLACK = 1.02


def find_candidates(
    nodes: Sequence[Node], spread: Spread, model: CostModel, variants: Mapping[str, str]
) -> dict[Node, Candidates]:
    """Also spreads pending reductions forward, which takes more than one pass only through loops."""
    found: dict[Node, Candidates] = {}
    memo: dict[object, Candidates] = {}
    spent, sums = where_pending_is_spent(nodes)
    demands = functools.cache(lambda: _demands(nodes))
    direct, detouring = spread
    firm_at = firm_axes(nodes) if model.must_divide and not direct else {}
    arriving: dict[Value, Options] = {}  # the options of the values that can come with a reduction pending
    has_detours, has_no_pending = bool(direct) and model.must_divide, arriving.keys().isdisjoint
    while True:
        grew = False
        for node in nodes:
            sig, known = node.sig, node.known
            if has_no_pending(node.operands):
                if node.is_view:
                    continue
            elif node not in sums or sum(map(arriving.__contains__, node.operands)) > 1:
                known = (*map(arriving.get, node.operands, known), *known[len(node.operands) :])
            demanded = demands().get(node.results[0]) if sig.expander.may_run_whole else None
            plain = None
            if has_detours and sig.expander.flops:
                plain = picked(direct, node.values)
                if node in detouring:  # its own detour does divide it
                    plain = sig.expander.detours(sig, node.mesh, plain)
            candidates = memo.get(key := (sig, known, demanded, plain, firm := firm_at.get(node, 0)))
            if candidates is None:
                variant = variants.get(sig.expander.variant_of or sig.kind)
                candidates = memo[key] = _price(node, known, plain, model, variant, demanded, firm)
            found[node] = candidates
            for i in candidates.pending:
                if (x := node.results[i]) not in spent:
                    before = arriving.get(x) or x.options
                    after = arriving[x] = _with_pending(before, candidates, i)
                    grew |= after is not before and node.op is None
        if not grew:
            return found


def _demands(nodes: Sequence[Node]) -> dict[Value, Layout | None]:
    """The layout that an annotation asks of each value, or of what elementwise ops make from it."""
    demands: dict[Value, Layout | None] = {}
    for node in reversed(nodes):
        layout = demands.get(node.results[0]) if node.sig.expander.is_elementwise else node.sig.attrs.get("layout")
        for x in node.operands:
            demands.setdefault(x, layout)
    return demands


@functools.cache
def _with_pending(options: Options, candidates: Candidates, result: int) -> Options:
    dims, pending = options.dims, candidates.pending[result]
    for layout in pending:
        dims = tuple([known | {axes} if axes else known for known, axes in zip(dims, layout.dims, strict=True)])
    return Options.of(options.mesh, dims, tuple(dict.fromkeys(options.pending) | pending))


def _offers(node: Node, known: ManyOptions, must_divide: bool, firm: int) -> tuple[Sequence[Strategy], Sequence[Price]]:
    try:
        return node.sig.expander.offers(node.sig, node.mesh, known, must_divide, firm)
    except DTensorError as error:
        raise error.at(node.op.place if node.op else "") from None


def _undetoured_flops(node: Node, plain: ManyOptions) -> float:
    """The most that a device runs, padding included, under the strategies that divide the op furthest."""
    sig, (strategies, prices) = node.sig, _offers(node, plain, must_divide=True, firm=0)
    flops = [price.flops for price in prices or [sig.expander.price(sig, strategy) for strategy in strategies]]
    finest = min(flops) * FLOP_SLACK
    return max([n * sig.expander.padding(sig, x) for x, n in zip(strategies, flops, strict=True) if n <= finest])


def _scratch_bytes(sig: Signature, strategy: Strategy) -> int:
    """What the expansion writes besides its last result, which Settle charges for anyway."""
    written = sum([written_bytes(step) for step, _ in sig.expander.template(sig, strategy).steps])
    return written - local_types(strategy.results, sig.results)[-1].nbytes


def _price(
    node: Node,
    known: ManyOptions,
    plain: ManyOptions | None,
    model: CostModel,
    variant: str | None,
    demanded: Layout | None,
    firm: int,
) -> Candidates:
    """`plain` is `known` without detours. It says how far the op has to be divided."""
    enough = 0.0
    if plain and [x.dims for x in plain] != [x.dims for x in known]:
        enough = _undetoured_flops(node, plain)
    strategies, prices = _offers(node, known, model.must_divide and not enough, firm)
    if not prices:
        return candidates_of(tuple(strategies), ())
    return _weighed(node, strategies, prices, model, variant, demanded, enough)


def _weighed(
    node: Node,
    strategies: Sequence[Strategy],
    prices: Sequence[Price],
    model: CostModel,
    variant: str | None,
    demanded: Layout | None,
    enough: float,
) -> Candidates:
    """The strategies that could win, with their costs. One that runs no more than `enough` FLOPs is divided."""
    sig = node.sig
    costs = [flops * model.per_flop + (model.of_traffic(traffic) if traffic else 0) for flops, traffic in prices]
    if variant or sig.expander.flops:
        kept = [i for i, strategy in enumerate(strategies) if strategy.variant == variant] or range(len(costs))
        if model.must_divide:
            work = {i: prices[i].flops * (sig.expander.padding(sig, strategies[i]) if enough else 1) for i in kept}
            least = max(enough, min(work.values()))
            kept = [i for i in kept if work[i] <= least * FLOP_SLACK or strategies[i].results == (demanded,)]
        else:  # drop what could not win even if it saved moving every operand and result, whole, both ways
            whole = 2 * sum([t.nbytes for t in sig.operands + sig.results])
            bound = min([costs[i] for i in kept]) + model.of_traffic(((node.mesh.axes, whole),))
            kept = [i for i in kept if costs[i] <= bound]
        strategies, costs = [strategies[i] for i in kept], [costs[i] for i in kept]
    if not model.must_divide and len({strategy.variant for strategy in strategies}) > 1:
        # An algorithm that sends less may pass over its data many more times.
        costs = [
            cost + _scratch_bytes(sig, x) * model.per_local_byte for cost, x in zip(costs, strategies, strict=True)
        ]
    least = min(costs)
    return candidates_of(tuple(strategies), tuple([cost - least for cost in costs]) if any(costs) else ())
