"""expand: stamp out each op's template, and the moves between them, as one device's program."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.ops import Block, Move, Op, Value, new_op, new_value
from dtensor.passes.expansion.buckets import bucket_all_reduces
from dtensor.passes.planning.flow import Scope, only_slices
from dtensor.passes.speed import gc_paused, picked, spliced
from dtensor.plan import Plan
from dtensor.program import Program
from expanders.core.expander import Strategy, view_strategy
from expanders.core.signature import signature
from expanders.core.template import Template
from expanders.relayout import after, relayout_template
from layouts import DTensorError, Layout
from layouts.errors import require_instance


def expand(plan: Plan) -> Program:
    """The program that each device runs."""
    require_instance(plan, Plan, "a plan", "Call dt.propagate first, or dt.partition for both steps.")
    with gc_paused():
        expansion = _Expansion(plan)
        body = expansion.block(plan.flow.root)
    plan.program = Program(plan, body, expansion.shards)
    return plan.program


class _Expansion:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.flow = plan, plan.flow
        self.shards: dict[Value, Value] = {}  # each value in the layout that it is made in
        self.copies: dict[Value, dict[Layout, tuple[Value, Scope]]] = {}  # and in others
        self.views: dict[tuple[Value, Layout], tuple[Value, Scope]] = {}
        self.at_hand: dict[tuple[Value, Layout], Value] = {}  # the views that every scope can use
        self.open: dict[Scope, list[Op]] = {}
        self.early: dict[Op, list[Op]] = {}  # an op, then the reductions of its results, to put in its place
        self.seen: dict[object, Sequence[Value]] = {}
        self.dropped: set[Value] = set()

    def block(self, scope: Scope) -> Block:
        plan, shards, at_hand, source, made = self.plan, self.shards, self.at_hand, scope.block, self.plan.made
        block = Block([new_value(made[x].local_type(x.type), None, x.label) for x in source.args])
        self.define(source.args, block.args)
        ops = self.open[scope] = []
        strategies, drops = plan.strategies, plan.drops
        for op in source.ops:
            if drops and op in drops:
                self.drop(drops[op])
            strategy = strategies.get(op)
            if strategy is None:
                if op in self.flow.scopes:
                    self.tied_op(op, scope)
                continue
            operands: list[Value] = []
            wanted = strategy.operands
            for x in op.operands:
                layout = wanted[len(operands)]
                if made.get(x) is layout:
                    operands.append(shards[x])
                else:
                    operands.append(at_hand.get((x, layout)) or self.fetch(x, layout, scope, op))
            template = op.sig.memo.get(strategy) or self.template(op, strategy)
            if template.only:
                ops.append(local := new_op(template.only, operands, op.id, op.location, op.cluster, (), op))
                shards[op.results[0]] = local.results[0]
            else:
                self.define(op.results, self.stamp(template, operands, ops, scope, op, op))
        block.results = [self.fetch(x, plan.wanted[source, i], scope, None) for i, x in enumerate(source.results)]
        del self.open[scope]
        block.ops = bucket_all_reduces(spliced(ops, self.early))
        return block

    def define(self, values: Sequence[Value], shards: Sequence[Value]) -> None:
        self.shards.update(zip(values, shards, strict=True))

    def template(self, op: Op, strategy: Strategy) -> Template:
        try:
            return op.sig.expander.template(op.sig, strategy)
        except DTensorError as error:
            raise error.at(op.place) from None

    def drop(self, values: set[Value]) -> None:
        """Forget the gathered copies of `values`, so that their next users gather again."""
        for x in values:
            self.copies.pop(x, None)
        self.dropped |= values
        self.at_hand.clear()
        self.views.clear()
        self.seen.clear()

    def tied_op(self, op: Op, scope: Scope) -> None:
        """An op whose layouts come from ties: one with regions, or a relayout in a group."""
        operands = [self.fetch(x, self.plan.wanted[op, i], scope, op) for i, x in enumerate(op.operands)]
        results: Sequence[Value] = operands
        if op.regions:
            regions = tuple(self.block(self.flow.scopes[region]) for region in op.regions)
            types = tuple(self.plan.made[x].local_type(x.type) for x in op.results)
            sig = signature(op.sig.expander, tuple(x.type for x in operands), op.attrs, types)
            local = new_op(sig, operands, op.id, op.location, op.cluster, regions, op)
            self.open[scope].append(local)
            results = local.results
        self.define(op.results, results)

    def fetch(self, x: Value, layout: Layout, scope: Scope, user: Op | None) -> Value:
        """The shard of `x` in `layout`."""
        made = self.plan.made.get(x)
        if made is layout:
            return self.shards[x]
        if made:
            return self.move(x, made, layout, scope, user)
        view, copy = x.op, self.views.get((x, layout))
        assert view
        # A product reads through a transpose beside it. One from outside its region would be a second buffer.
        is_transpose = view.sig.kind == "transpose"
        is_absorbed = is_transpose and user and user.sig.kind == "dot_general"
        if copy and (copy[1] is scope if is_absorbed else copy[1] in self.open):
            return copy[0]
        strategy = view_strategy(view.sig, layout)
        operands = [self.fetch(view.operands[0], strategy.operands[0], scope, user)] if view.operands else []
        template = view.sig.memo.get(strategy) or self.template(view, strategy)
        (shard,) = self.stamp(template, operands, self.open[scope], scope, view, view)
        self.views[x, layout] = (shard, scope)
        if scope is self.flow.root and not is_transpose:
            self.at_hand[x, layout] = shard
        return shard

    def move(self, x: Value, made: Layout, layout: Layout, scope: Scope, user: Op | None) -> Value:
        """Relayout `x` from the cheapest copy at hand."""
        copies = self.copies.setdefault(x, {})
        copy = copies.get(layout)
        if copy and copy[1] in self.open:
            return copy[0]
        if scope.is_loop and x not in self.dropped:
            outer = scope.hoisted_to(self.flow.homes.get(x, self.flow.root))
            is_sliced = user and only_slices(user.sig, scope.weight / outer.weight) and _views(user.operands[0], x)
            if not (is_sliced and layout.shards < made.shards):
                scope = outer
        source, shard, price = made, self.shards[x], self.plan.model.of_move
        for other, (value, home) in copies.items():
            if _encloses(home, scope) and price(x.type, other, layout) < price(x.type, source, layout):
                source, shard = other, value
        template, ops = relayout_template(x.type, source, layout), self.open[scope]
        origin, site, producer = Move(x, source, layout, user), user or x.op, shard.op
        is_at_home = scope is self.flow.homes.get(x, self.flow.root)
        if source.partial and layout.shards >= source.shards and is_at_home and producer and producer.origin is x.op:
            # Reducing at once frees the unreduced buffer, which would otherwise live until its first use.
            (shard,) = self.stamp(template, [shard], self.early.setdefault(producer, [producer]), None, origin, site)
        else:
            if x in self.dropped and (anchor := next((op.results[0] for op in ops[-1:] if op.results), None)):
                (shard,) = self.stamp(after(shard.type, anchor.type), [shard, anchor], ops, None, origin, site)
            (shard,) = self.stamp(template, [shard], ops, scope, origin, site)
        copies[layout] = (shard, scope)
        return shard

    def stamp(
        self,
        template: Template,
        values: list[Value],
        ops: list[Op],
        scope: Scope | None,
        origin: Op | Move,
        site: Op | None,
    ) -> Sequence[Value]:
        """Append the template to `ops`. Steps that `scope` holds already, such as a halo exchange, are reused."""
        op_id, location, cluster = (site.id, site.location, site.cluster) if site else (0, None, None)
        if self.flow.meshes and isinstance(origin, Move):  # a move runs where its value is, whoever asks for it
            cluster = self.plan.clusters[origin.target.mesh]
        if template.only:
            ops.append(op := new_op(template.only, values, op_id, location, cluster, (), origin))
            return op.results
        is_shared = scope and len(template.steps) > 1
        for sig, indices in template.steps:
            operands = picked(values, indices)
            key = (sig, scope, cluster, *operands) if is_shared and not sig.expander.has_effects else None
            made = key and self.seen.get(key)
            if not made:
                op = new_op(sig, operands, op_id, location, cluster, (), origin)
                ops.append(op)
                made = op.results
                if key:
                    self.seen[key] = made
            values += made
        return picked(values, template.results)


def _encloses(outer: Scope, inner: Scope | None) -> bool:
    while inner and inner is not outer:
        inner = inner.parent
    return inner is outer


def _views(operand: Value, x: Value) -> bool:
    """Whether `operand` is `x`, or a view of it."""
    while operand is not x and operand.op and operand.op.operands and operand.op.sig.expander.is_view(operand.op.sig):
        operand = operand.op.operands[0]
    return operand is x
