"""Threads variables through a program as plain values.

A resource input becomes its contents, and one more input lists the status of each. After the program's own
results come the contents of each variable that it may write, and then the new statuses with a fault code at their
end. A handle becomes the variable's number, which matters only where a loop or a branch chooses among variables.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.backends.lowering.copier import Copier, Port, ports_of
from dtensor.backends.lowering.members import union_of
from dtensor.ir.aliases import accesses, handle_sources, is_handle
from dtensor.ir.ops import Block, Op, Value, has_effects, inputs_of, new_value
from dtensor.program import Program
from expanders.core.signature import Signature
from expanders.resources import ResourceOp, Status, contents_type, unreadable
from layouts import DTensorError, Layout, TensorType

CODE = TensorType((), np.int32)
Key = tuple[str, Value | None]
"""("contents" or "status", the variable's first handle), or FAULT."""

FAULT: Key = ("fault", None)


class PureProgram(NamedTuple):
    program: Program
    written: list[int]  # the inputs whose contents follow the results, in order
    reads: list[tuple[str, str]]  # the variable's name and the place of each read that can fail

    def error(self, fault: int) -> DTensorError:
        read, status = divmod(fault - 1, len(Status))
        name, place = self.reads[read]
        return unreadable(name, Status(status)).at(place)


def lower_state(program: Program, same_as: tuple[tuple[int, int], ...] = ()) -> PureProgram:
    """`same_as` pairs an input with an earlier one that is given the same variable."""
    return _StateLowering(program, dict(same_as)).run()


class _StateLowering(Copier):
    def __init__(self, program: Program, same_as: dict[int, int]) -> None:
        super().__init__(program)
        args = program.body.args
        self.first = {args[i]: args[j] for i, j in same_as.items()}
        sources = handle_sources(program.body)
        self.candidates = {x: list(dict.fromkeys(self.first.get(s, s) for s in sources[x])) for x in sources}
        self.numbers = {x: n for n, x in enumerate(dict.fromkeys(v for vs in self.candidates.values() for v in vs))}
        self.state: dict[Key, Value] = {}
        self.readable: set[Value] = set()  # statuses that are INITIALISED, unless a fault is already recorded
        self.reads: list[tuple[str, str]] = []

    def run(self) -> PureProgram:
        source, (inputs, outputs) = self.program.body, ports_of(self.program)
        everywhere = Layout.whole(union_of(self.program.plan.clusters), 1)
        self.body.args = [new_value(_plain(x.type), None, x.label) for x in source.args]
        inputs = [port._replace(whole=_plain(port.whole)) for port in inputs]
        variables = {i: x for i, x in enumerate(source.args) if is_handle(x)}
        statuses = new_value(CODE.with_shape([len(variables)]), None, "variable_statuses")
        self.body.args.append(statuses)
        inputs.append(Port(statuses.type, everywhere, statuses.label))
        for n, (i, x) in enumerate(variables.items()):
            self.state["contents", x] = self.body.args[i]
            self.state["status", x] = self.reshape(self.slice_dim(statuses, 0, n, n + 1), ())
        for x in self.numbers:
            if x.op:
                self.state["contents", x] = self.full(x.shape, 0, x.dtype)
                self.state["status", x] = self.code(Status.UNINITIALISED)
        self.state[FAULT] = self.code(0)
        given = zip(source.args, self.body.args, strict=False)
        results = self.inline(source, [self.number(old) if is_handle(old) else new for old, new in given])
        changed = set(self.changed_by([source]))
        written = [i for i, x in variables.items() if ("contents", x) in changed]
        codes = [*(self.state["status", self.first.get(x, x)] for x in variables.values()), self.state[FAULT]]
        report = self.concatenate([self.reshape(code, [1]) for code in codes], 0)
        self.body.results = [*results, *(self.state["contents", variables[i]] for i in written), report]
        outputs += [*(inputs[i] for i in written), Port(report.type, everywhere)]
        return PureProgram(self.lowered(self.program.mesh, inputs, outputs), written, self.reads)

    def code(self, number: int) -> Value:
        return self.constant(int(number), CODE.dtype)

    def number(self, variable: Value) -> Value:
        return self.code(self.numbers[self.first.get(variable, variable)])

    def changed_by(self, blocks: Sequence[Block]) -> list[Key]:
        """The part of the state that `blocks` may change."""
        found = [(op.sig.expander, handle) for block in blocks for op, handle in accesses(block.ops)]
        written = (self.candidates[x] for expander, x in found if isinstance(expander, ResourceOp) and expander.writes)
        variables = dict.fromkeys(variable for candidates in written for variable in candidates)
        return [FAULT] * bool(found) + [(part, x) for x in variables for part in ("contents", "status")]

    def lower(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind == "while":
            return self.lower_loop(op, operands)
        if op.kind == "case":
            return self.lower_branches(op, operands)
        if op.kind == "var_handle":
            self.state["status", op.results[0]] = self.code(Status.UNINITIALISED)
            return [self.number(op.results[0])]
        if isinstance(op.sig.expander, ResourceOp):
            operands[0] = op.operands[0]  # the old handle, which says what it may stand for
        self.cluster = op.cluster
        results = self.add(op.sig, operands)
        self.cluster = None
        return results

    def add(self, sig: Signature, operands: Sequence[Value], regions: tuple[Block, ...] = ()) -> Sequence[Value]:
        if not isinstance(sig.expander, ResourceOp):
            return super().add(sig, operands, regions)
        if sig.expander.decompose:
            return sig.expander.decompose(self, *operands, **sig.attrs)
        cluster, self.cluster = self.cluster, None  # every device of every mesh keeps the statuses and the fault
        results = self.access(sig, operands)
        self.cluster = cluster
        return results

    def access(self, sig: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        if sig.kind == "read_variable":
            self.require_readable(operands[0])
            return [self.load("contents", operands[0])]
        if sig.kind == "var_is_initialized":
            return [self.compare("EQ", self.load("status", operands[0]), int(Status.INITIALISED))]
        if sig.kind == "assign_variable":
            self.store("contents", *operands)
            self.readable.add(status := self.code(Status.INITIALISED))
        else:
            status = self.code(Status.DESTROYED)
        self.store("status", operands[0], status)
        return ()

    def is_chosen(self, handle: Value, variable: Value) -> Value:
        return self.compare("EQ", self.values[handle], self.number(variable))

    def load(self, part: str, handle: Value) -> Value:
        first, *others = self.candidates[handle]
        value = self.state[part, first]
        for variable in others:
            value = self.select(self.is_chosen(handle, variable), self.state[part, variable], value)
        return value

    def store(self, part: str, handle: Value, value: Value) -> None:
        for variable in (candidates := self.candidates[handle]):
            old = self.state[part, variable]
            new = self.select(self.is_chosen(handle, variable), value, old) if len(candidates) > 1 else value
            self.state[part, variable] = new

    def require_readable(self, handle: Value) -> None:
        """Record the first read of a variable that has no contents. The program goes on, with zeros."""
        status = self.load("status", handle)
        if status in self.readable:
            return
        self.readable.add(status)
        assert self.current and isinstance(self.current.origin, Op)
        names = (x.op.attrs["name"] if x.op else x.name for x in self.candidates[handle])
        self.reads.append((" or ".join(names), self.current.origin.place))
        fault = self.binary("add", status, 1 + (len(self.reads) - 1) * len(Status))
        is_first = self.op("and", self.compare("NE", status, int(Status.INITIALISED)), self.is_sound())
        self.state[FAULT] = self.select(is_first, fault, self.state[FAULT])

    def is_sound(self) -> Value:
        return self.compare("EQ", self.state[FAULT], 0)

    def inline_regions(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        start = len(self.block.ops)
        results = super().inline_regions(op, operands)
        if op.kind == "parallel_execute":
            self.block.ops[start:] = _work_before_sends(self.block.ops[start:])
        return results

    def lower_branches(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        keys, regions = self.changed_by(op.regions), []
        state, readable = self.state, self.readable
        for region in op.regions:
            self.state, self.readable = dict(state), set(readable)
            with self.inside(Block()) as block:
                block.results = self.inline(region) + [self.state[key] for key in keys]
            regions.append(block)
        self.state, self.readable = state, readable
        results = self.region_op("case", operands, regions, [x.type for x in regions[0].results], **op.attrs)
        self.state.update(zip(keys, results[len(op.results) :], strict=True))
        return results[: len(op.results)]

    def lower_loop(self, op: Op, carries: list[Value]) -> Sequence[Value]:
        (condition, body), keys, count = op.regions, self.changed_by(op.regions), len(carries)
        # A condition cannot hand on state, so one that has any runs before the loop and after each trip instead.
        is_rotated = bool(self.changed_by([condition]))

        def carried(values: list[Value]) -> list[Value]:
            proceed = self.inline(condition, values) if is_rotated else []
            return values + [self.state[key] for key in keys] + proceed

        def enter(args: Sequence[Value]) -> Sequence[Value]:
            self.state.update(zip(keys, args[count:], strict=False))
            return args[:count]

        def test(*args: Value) -> list[Value]:
            own = enter(args)
            (proceed,) = args[-1:] if is_rotated else self.inline(condition, own)
            return [self.op("and", proceed, self.is_sound()) if keys else proceed]  # zeros might never end it

        init, readable = carried(carries), set(self.readable)
        types = [x.type for x in init]
        regions = self.region(types, test), self.region(types, lambda *args: carried(self.inline(body, enter(args))))
        self.readable = readable
        return enter(self.region_op("while", init, regions, types, **op.attrs))


def _work_before_sends(ops: list[Op]) -> list[Op]:
    """Reorder the pure ops of parallel regions, so that none waits for what another computes and then sends."""
    made = {x for op in ops for x in op.results}
    stages: dict[Op, int] = {}  # 0: sends of outer values, 1: the regions' work, 2: sends of it, and what follows
    least_for_effects = 0
    for op in ops:
        before = [stages[x.op] for x in inputs_of(op) if x.op and x in made]
        stages[op] = (2 if before else 0) if op.kind == "send" else max([1, *before])
        if has_effects(op):
            stages[op] = least_for_effects = max(stages[op], least_for_effects)
    return sorted(ops, key=stages.__getitem__)


def _plain(tensor: TensorType) -> TensorType:
    return contents_type(tensor) if type(tensor) is not TensorType else tensor
