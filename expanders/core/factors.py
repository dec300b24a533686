"""Factor rules, and the one expander that serves every op that states one."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from expanders.core.expander import Expander, ManyOptions, Price, Strategy
from expanders.core.options import NO_CHOICES, Choices, Options, assignments, proposed_bits, uncontested_axes
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter, Template
from layouts import Axes, Layout, Mesh, Shape, group_size
from layouts.layout import local_types
from layouts.mesh import bits_of, disjoint, merged
from layouts.shards import identity

FAR = 16  # an operand this many times its result is never worth gathering just to spare a reduction
_NO_AXES = itertools.repeat(())

Factors = tuple[int | None, ...]
Linearity = tuple[tuple[str, tuple[int, ...]], ...]


class Rule(NamedTuple):
    """Like an einsum: each dimension names a factor (0, 1, 2...), or None if it must be whole.

    Dimensions with one factor take the same mesh axes. A factor that no result has is reduced: sharding it
    leaves the results partial by `reduction`. With no `reduction`, it must be in `moves`.
    """

    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    reduction: str = ""
    addends: tuple[int, ...] = ()  # operands that enter the reduction once, and so are partial with the results
    linear: Linearity = ()  # (reduction, operands): if these are all partial, the results are
    moves: frozenset[int] = frozenset()  # factors that need the op's own `expand_moves` when they are sharded


@functools.cache
def linear_in(*operands: int) -> Linearity:
    """For an op that only copies the elements of `operands`: any pending reduction passes through."""
    return tuple((reduction, operands) for reduction in ("sum", "max", "min"))


ExpandMoves = Callable[..., Sequence[Local]]


@dataclasses.dataclass(eq=False, kw_only=True)
class FactorExpander(Expander):
    """With no moving factor sharded, the local op is the global one with local shapes."""

    rule: Callable[[Signature], Rule]
    expand_moves: ExpandMoves | None = None  # (emit, sig, strategy, *shards), as `Expander.expand`
    localize: Callable[[Signature, Strategy], dict[str, object]] | None = None  # attributes that differ locally
    view: bool = False

    _has_own_rules: ClassVar[bool] = False
    _has_own_expansion: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        def overrides(*methods: str) -> bool:
            return any(getattr(cls, name) is not getattr(FactorExpander, name) for name in methods)

        cls._has_own_rules = overrides("compute_layout_forward", "compute_layout_backward")
        cls._has_own_expansion = overrides("expand", "expand_locally")

    def rule_of(self, sig: Signature) -> Rule:
        rule: Rule | None = sig.memo.get(Rule)
        if rule is None:
            rule = sig.memo[Rule] = self.rule(sig)
        return rule

    def has_rule(self, sig: Signature) -> bool:
        return True

    def is_view(self, sig: Signature) -> bool:
        return self.view

    def view_strategy(self, sig: Signature, result: Layout) -> Strategy:
        if not sig.operands:
            return Strategy((), (result,))
        dims = tuple(map((*result.dims, ()).__getitem__, _result_dims(self.rule_of(sig))))
        return Strategy((Layout.of(result.mesh, dims, result.partial, result.reduction),), (result,))

    def compute_layout_forward(self, sig: Signature, mesh: Mesh, operands: ManyOptions) -> ManyOptions:
        rule = self.rule_of(sig)
        return _propose(mesh, rule.operands, operands, rule.results)

    def compute_layout_backward(
        self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions
    ) -> ManyOptions:
        rule = self.rule_of(sig)
        return _propose(mesh, rule.operands + rule.results, operands + results, rule.operands)

    def settled_options(self, sig: Signature, mesh: Mesh, options: ManyOptions) -> ManyOptions:
        if self._has_own_rules:
            return super().settled_options(sig, mesh, options)
        if not sig.operands:
            return options
        rule = self.rule_of(sig)
        return _settled(rule.operands + rule.results, mesh, options)

    def detours(self, sig: Signature, mesh: Mesh, options: ManyOptions) -> ManyOptions:
        """Where two dimensions of a result compete for an axis, the later one may take the idle axes instead."""
        rule = self.rule_of(sig)
        tensors = rule.operands + rule.results
        choices = _factor_choices(tensors, options)
        names = {f: {axis.name for axes in proposed for axis in axes} for f, proposed in choices.items()}
        idle = tuple([axis for axis in mesh.axes if not any(axis.name in used for used in names.values())])
        pairs = itertools.combinations([f for f in rule.results[0] if f in names], 2) if idle else ()
        rivals = {second for first, second in pairs if names[first] & names[second]}
        if not rivals:
            return options
        return tuple(
            Options.of(mesh, [own | {idle} if f in rivals else own for f, own in zip(factors, x.dims, strict=True)])
            for factors, x in zip(tensors, options, strict=True)
        )

    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        return list(_strategies(self.rule_of(sig), mesh, operands + results))

    def steady_axes(self, sig: Signature, options: ManyOptions) -> int:
        if self.may_run_whole:
            return 0
        rule = self.rule_of(sig)
        may_reduce = not rule.reduction or bool(self.flops) or sig.operands[0].size >= FAR * sig.results[0].size
        dear = rule.moves if may_reduce else rule.moves | reduced_factors(rule)
        return _steady(rule.operands + rule.results, options, dear)

    def offers(
        self, sig: Signature, mesh: Mesh, options: ManyOptions, must_divide: bool, firm: int
    ) -> tuple[Sequence[Strategy], Sequence[Price]]:
        rule = self.rule_of(sig)
        if self.has_own_strategies() or rule.moves or (self.flops and not must_divide):
            return super().offers(sig, mesh, options, must_divide, firm)
        if not self.flops:
            return _strategies(rule, mesh, options, (), firm), ()
        sizes = self._factor_sizes(sig)
        # A factor with room for the whole mesh is as good as any larger, and then more signatures share the work.
        limits = [min(sizes[f], mesh.size) or 1 for f in _factor_choices(rule.operands + rule.results, options)]
        return _strategies(rule, mesh, options, tuple(limits), firm), ()

    def has_own_strategies(self) -> bool:
        """Whether its strategies or their prices may be other than the rule says, even with no moving factor."""
        return type(self) is not FactorExpander

    def carriers(self, sig: Signature) -> Sequence[tuple[int, ...]]:
        return [carriers for _, carriers in self.rule_of(sig).linear]

    def factor_axes(self, sig: Signature, strategy: Strategy) -> dict[int, Axes]:
        """The axes of each sharded factor."""
        rule = self.rule_of(sig)
        return {
            factor: axes
            for factors, layout in zip(rule.operands + rule.results, strategy.operands + strategy.results, strict=True)
            for factor, axes in zip(factors, layout.dims, strict=True)
            if axes and factor is not None
        }

    def _moves_data(self, sig: Signature, strategy: Strategy) -> bool:
        moves = self.rule_of(sig).moves
        return bool(moves) and not moves.isdisjoint(self.factor_axes(sig, strategy))

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        flops = 0.0
        if self.flops:
            flops, sizes = self.flops(sig), self._factor_sizes(sig)
            for factor, axes in self.factor_axes(sig, strategy).items():
                flops /= min(group_size(axes), sizes[factor] or 1)
        return Price(flops, self.template(sig, strategy).traffic if self._moves_data(sig, strategy) else ())

    def padding(self, sig: Signature, strategy: Strategy) -> float:
        sizes = self._factor_sizes(sig)
        splits = [(sizes[f] or 1, group_size(axes)) for f, axes in self.factor_axes(sig, strategy).items()]
        return math.prod([-(-size // count) * min(size, count) / size for size, count in splits])

    def _factor_sizes(self, sig: Signature) -> dict[int | None, int]:
        rule = self.rule_of(sig)
        shapes = [x.shape for x in sig.operands + sig.results]
        return dict(zip(itertools.chain(*rule.operands, *rule.results), itertools.chain(*shapes), strict=True))

    def template(self, sig: Signature, strategy: Strategy) -> Template:
        template: Template | None = sig.memo.get(strategy)
        if template is None and self.is_one_local_op(sig, strategy):
            template = sig.memo[strategy] = Template.of(self._local_signature(sig, strategy))
        return template or super().template(sig, strategy)

    def is_one_local_op(self, sig: Signature, strategy: Strategy) -> bool:
        """Whether `expand` would emit just the local op, as it nearly always does. Then it need not be recorded."""
        if self._has_own_expansion:
            return False
        rule = self.rule_of(sig)
        if rule.moves and self._moves_data(sig, strategy):
            return False
        return not rule.reduction or all(map(Layout.divides, strategy.operands, [x.shape for x in sig.operands]))

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        if self.expand_moves and self._moves_data(sig, strategy):
            return self.expand_moves(emit, sig, strategy, *operands)
        return self.expand_locally(emit, sig, strategy, *operands)

    def expand_locally(
        self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local
    ) -> Sequence[Local]:
        """The op on local shapes, with the padding of reduced factors masked."""
        if self.rule_of(sig).reduction:
            operands = self.mask_reduced(emit, sig, strategy, operands)
        return emit.add(self._local_signature(sig, strategy), operands)

    def _local_signature(self, sig: Signature, strategy: Strategy) -> Signature:
        operands, results = local_types(strategy.operands, sig.operands), local_types(strategy.results, sig.results)
        attrs = {**sig.attrs, "shape": results[0].shape} if "shape" in sig.attrs else sig.attrs
        if self.localize:
            attrs = {**attrs, **self.localize(sig, strategy)}
        is_whole = operands == sig.operands and results == sig.results and attrs == sig.attrs
        return sig if is_whole else Signature(self, attrs, operands, results)  # not interned: a template keeps it

    def mask_reduced(
        self, emit: LocalEmitter, sig: Signature, strategy: Strategy, operands: Sequence[Local]
    ) -> tuple[Local, ...]:
        """`operands` with the reduction's identity in the padding of each reduced factor that does not move."""
        rule, masked = self.rule_of(sig), list(operands)
        reduced = reduced_factors(rule) - rule.moves
        for i, (factors, layout, whole) in enumerate(zip(rule.operands, strategy.operands, sig.operands, strict=True)):
            for dim, factor in enumerate(factors):
                if factor in reduced and whole.shape[dim] % layout.counts[dim]:
                    fill = identity(rule.reduction, whole.dtype)
                    masked[i] = emit.mask_padding(masked[i], dim, layout.dims[dim], whole.shape[dim], fill)
        return tuple(masked)


@functools.cache
def reduced_factors(rule: Rule) -> frozenset[int]:
    kept = {f for factors in rule.results for f in factors}
    return frozenset(f for factors in rule.operands for f in factors if f is not None and f not in kept)


@functools.cache
def _result_dims(rule: Rule) -> list[int]:
    """Where each dimension of the one operand goes, or -1 if it must be whole."""
    return [-1 if factor is None else rule.results[0].index(factor) for factor in rule.operands[0]]


@functools.cache
def _factor_choices(tensors: tuple[Factors, ...], options: ManyOptions) -> dict[int | None, Choices]:
    choices: dict[int | None, Choices] = {}
    for i, option in enumerate(options):
        if option.bits:
            for dim, proposed in enumerate(option.dims):
                if proposed and (factor := tensors[i][dim]) is not None:
                    known = choices.setdefault(factor, proposed)
                    if known is not proposed:
                        choices[factor] = known | proposed
    return choices


@functools.cache
def _propose(mesh: Mesh, known: tuple[Factors, ...], options: ManyOptions, asked: tuple[Factors, ...]) -> ManyOptions:
    choices = _factor_choices(known, options)
    return tuple([Options.of(mesh, [choices.get(f, NO_CHOICES) for f in factors]) for factors in asked])


@functools.cache
def _settled(tensors: tuple[Factors, ...], mesh: Mesh, options: ManyOptions) -> ManyOptions:
    """Both rules in one step: every dimension gets all the choices of its factor."""
    choices, settled = _factor_choices(tensors, options).get, []
    for i, x in enumerate(options):
        dims = tuple(map(choices, tensors[i], x.dims))
        settled.append(x if dims == x.dims else Options.of(mesh, dims))
    return tuple(settled)


@functools.cache
def _steady(tensors: tuple[Factors, ...], options: ManyOptions, dear: frozenset[int]) -> int:
    among = -1
    for i, factors in enumerate(tensors):
        if None in factors or dear:
            for dim, proposed in enumerate(options[i].dims):
                if proposed and (factors[dim] is None or factors[dim] in dear):
                    among &= ~proposed_bits(proposed)
    return uncontested_axes(_factor_choices(tensors, options).values(), among)


@functools.cache
def _strategies(rule: Rule, mesh: Mesh, options: ManyOptions, sizes: Shape = (), firm: int = 0) -> tuple[Strategy, ...]:
    """With the `sizes` of the factors that have choices, only the strategies that divide the work furthest."""
    tensors = rule.operands + rule.results
    choices = _factor_choices(tensors, options)
    found_assignments = _finest(tuple(choices.values()), sizes) if sizes else assignments(tuple(choices.values()))
    summing = list(filter(reduced_factors(rule).__contains__, choices)) if rule.reduction else ()
    arrivals = [
        (i, layout, carriers)
        for reduction, carriers in rule.linear
        for i in carriers
        for layout in options[i].pending
        if layout.reduction == reduction
    ]
    found: list[Strategy] = []
    for assignment in found_assignments:
        used = sum(assignment, ())
        idle = firm and firm & ~bits_of(used)
        if idle and not arrivals:
            continue
        axes_of = dict(zip(choices, assignment)).get  # noqa: B905
        layouts = [Layout.of(mesh, tuple(map(axes_of, factors, _NO_AXES))) for factors in tensors]
        summed: Axes = sum(map(axes_of, summing, _NO_AXES), ()) if summing else ()
        if not idle:
            found.append(_strategy(rule, layouts, summed, rule.reduction))
        for i, arriving, carriers in arrivals:
            passed, reduction = arriving.partial, arriving.reduction
            if (
                arriving.dims == layouts[i].dims
                and not idle & ~arriving.partial_bits
                and (not summed or reduction == rule.reduction)
                and disjoint(passed, used)
            ):
                chosen = layouts.copy()
                for k in carriers:
                    chosen[k] = Layout.of(mesh, layouts[k].dims, passed, reduction)
                found.append(_strategy(rule, chosen, passed + summed, reduction))
    return tuple(dict.fromkeys(found) if arrivals else found)


@functools.cache
def _finest(choices: tuple[Choices, ...], sizes: Shape) -> list[tuple[Axes, ...]]:
    shares = {a: math.prod(map(min, map(group_size, a), sizes)) for a in assignments(choices)}
    most = max(shares.values())
    return [assignment for assignment, share in shares.items() if share == most]


def _strategy(rule: Rule, layouts: list[Layout], pending: Axes, reduction: str) -> Strategy:
    """With the results and the addends `pending`."""
    count = len(rule.operands)
    if pending:
        layouts, pending = layouts.copy(), merged(sorted(pending))
        for i in (*rule.addends, *range(count, len(layouts))):
            layouts[i] = Layout.of(layouts[i].mesh, layouts[i].dims, pending, reduction)
    return Strategy(tuple(layouts[:count]), tuple(layouts[count:]))
