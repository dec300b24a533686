"""The Expander protocol. The base class is also the fallback: it runs an op replicated."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from expanders.core.options import Options, join
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter, Template, Traffic, record
from layouts import Layout, Mesh, TensorType

ManyOptions = tuple[Options, ...]


class Strategy(NamedTuple):
    """Layouts that an op can run with. `variant` tells apart algorithms that take the same layouts."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    variant: str = ""

    def busy_axes(self) -> int:
        """The bits of the axes that split some tensor, or that one is partial over."""
        bits = 0
        for layout in self.operands + self.results:
            bits |= layout.bits | layout.partial_bits
        return bits


class Price(NamedTuple):
    flops: float  # per device, padding aside
    traffic: Traffic = ()


@dataclasses.dataclass(eq=False)
class Expander:
    """All that is known about one op kind. Every method is a pure function of its arguments.

    `infer(*types, **attrs)` is the shape rule and `kernel(*arrays, **attrs)` the NumPy kernel; each returns
    one result, or a tuple. A kernel never writes to its operands, and never raises on the junk in padding.
    """

    kind: str
    infer: Callable[..., TensorType | Iterable[TensorType]]
    kernel: Callable[..., Any] | None = None
    _: dataclasses.KW_ONLY
    doc: str = ""  # how it shards and what it sends, for docs/ops.md
    flops: Callable[[Signature], float] | None = None  # only for ops that are worth dividing at any cost
    may_run_whole: bool = False  # may leave `flops` undivided to give the very layout that an annotation demands
    has_effects: bool = False
    may_duplicate: bool = True  # an op with effects never may
    if_stateless: Expander | None = None  # where effects are only assumed: serves the ops marked `is_stateless`
    is_elementwise: bool = False  # and so takes scalars in place of any operands
    variant_names: tuple[str, ...] = ()  # if given, a planning option that names any other variant is an error
    variant_of: str = ""  # for a raised op: the kind whose planning option forces its variant too
    slices_operand: bool = False  # reads a small part of operand 0, so a loop never gathers the whole of it
    has_detours: bool = False  # whether to ask `detours`
    remedy: str = "Register it under that name with dt.register_op, and load the program again."  # if it has no kernel

    def has_rule(self, sig: Signature) -> bool:
        """False if the op can only run replicated, and is to be reported as a fallback."""
        return False

    def is_view(self, sig: Signature) -> bool:
        """Whether the op is so cheap that each use gets its own copy; see `view_strategy`."""
        return False

    def view_strategy(self, sig: Signature, result: Layout) -> Strategy:
        """For a view: the way to give `result` with no traffic. There is one for every layout."""
        raise NotImplementedError

    def compute_layout_forward(self, sig: Signature, mesh: Mesh, operands: ManyOptions) -> ManyOptions:
        """What the operands propose for the results. More options in never gives fewer out."""
        return tuple(Options.none(mesh, result.rank) for result in sig.results)

    def compute_layout_backward(
        self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions
    ) -> ManyOptions:
        """What the results, and the other operands, propose for each operand."""
        return operands

    def settled_options(self, sig: Signature, mesh: Mesh, options: ManyOptions) -> ManyOptions:
        """The options of the operands and results, once the backward and forward rules have nothing to add."""
        count = len(sig.operands)
        while True:
            operands, results = options[:count], options[count:]
            operands = tuple(map(join, operands, self.compute_layout_backward(sig, mesh, operands, results)))
            results = tuple(map(join, results, self.compute_layout_forward(sig, mesh, operands)))
            if operands + results == options:
                return options
            options = operands + results

    def detours(self, sig: Signature, mesh: Mesh, options: ManyOptions) -> ManyOptions:
        """The operands' and results' options, with those that no annotation asks for but that may send less.

        They spread as the others do, but no contraction has to be divided by them.
        """
        return options

    def steady_axes(self, sig: Signature, options: ManyOptions) -> int:
        """The bits of the proposed axes that have just one place in the op, where they cost it nothing."""
        return 0

    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        """The strategies worth weighing, in a fixed order; at least one."""
        whole = (tuple(Layout.whole(mesh, t.rank) for t in types) for types in (sig.operands, sig.results))
        return [Strategy(next(whole), next(whole))]

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        """Emit one device's ops. Shards come and go padded, and padding holds anything."""
        return emit.add(sig, operands)

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        return Price(self.flops(sig) if self.flops else 0, self.template(sig, strategy).traffic)

    def padding(self, sig: Signature, strategy: Strategy) -> float:
        """How many times the priced FLOPs a device runs, once uneven shards are padded."""
        return 1.0

    def pruned(self, sig: Signature, used: tuple[int, ...]) -> tuple[Signature, Sequence[int], Sequence[int]] | None:
        """A cheaper op that gives at least the results in `used`, with the operands and results that it keeps."""
        return None

    def offers(
        self, sig: Signature, mesh: Mesh, options: ManyOptions, must_divide: bool, firm: int
    ) -> tuple[Sequence[Strategy], Sequence[Price]]:
        """The strategies, and their prices unless all are equal.

        Those that leave one of the `firm` axes idle may be left out, and with `must_divide` the undivided ones.
        """
        count = len(sig.operands)
        return self.priced(sig, self.strategies(sig, mesh, options[:count], options[count:]), firm)

    def priced(self, sig: Signature, strategies: list[Strategy], firm: int) -> tuple[list[Strategy], Sequence[Price]]:
        if firm and len(strategies) > 1:
            strategies = [strategy for strategy in strategies if not firm & ~strategy.busy_axes()] or strategies
        return strategies, [self.price(sig, strategy) for strategy in strategies] if len(strategies) > 1 else ()

    def carriers(self, sig: Signature) -> Sequence[tuple[int, ...]]:
        """Each set of operands that can together bring a pending reduction through the op."""
        return ()

    def wire_bytes(self, sig: Signature) -> float:
        """For a per-device op: the bytes that one device sends."""
        return 0

    def template(self, sig: Signature, strategy: Strategy) -> Template:
        template: Template | None = sig.memo.get(strategy)
        if template is None:
            template = sig.memo[strategy] = record(
                sig.operands, strategy.operands, lambda emit, *shards: self.expand(emit, sig, strategy, *shards)
            )
        return template


def view_strategy(sig: Signature, result: Layout) -> Strategy:
    """`Expander.view_strategy`, computed once."""
    strategy: Strategy | None = sig.memo.get(result)
    if strategy is None:
        strategy = sig.memo[result] = sig.expander.view_strategy(sig, result)
    return strategy
