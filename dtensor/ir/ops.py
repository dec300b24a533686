"""SSA values, ops and blocks. Graphs and per-device programs are both made of them."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from expanders.core.emitter import Operand
from expanders.core.options import Options
from expanders.core.signature import Signature
from layouts import Layout, Mesh, TensorType

sig_of, results_of, regions_of = map(operator.attrgetter, ("sig", "results", "regions"))
"""For `map`, which is several times as quick as a loop."""


class Location(NamedTuple):
    """Where an op came from. `scope` is a path of layers or functions, such as "block0/attention"."""

    file: str
    line: int
    scope: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclasses.dataclass(eq=False)
class Cluster:
    """Ops that run on one mesh. Until planning, a `device` name may stand in for the mesh."""

    mesh: Mesh | None
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    device: str = ""

    def __str__(self) -> str:
        return self.device if self.mesh is None else self.mesh.name or repr(self.mesh)


class Value(Operand):
    """The result of `op`, or a block's argument if that is None."""

    __slots__ = ("label", "op", "options", "touching")

    op: Op | None
    label: str
    # Spread sets these on its own copy of a graph. Large dicts of them would miss the processor's cache at each step.
    options: Options
    touching: list[Any] | None

    @property
    def name(self) -> str:
        """The name that the user gave, or else one made from the op's."""
        if self.label or self.op is None:
            return self.label
        return self.op.name if len(self.op.results) == 1 else f"{self.op.name}#{self.op.results.index(self)}"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


class Op:
    """See `new_op`. `id` is unique in a graph and survives simplification; in a program it is the origin's."""

    __slots__ = ("cluster", "id", "location", "operands", "origin", "regions", "results", "sig")

    sig: Signature
    operands: Sequence[Value]
    results: tuple[Value, ...]
    id: int
    location: Location | None
    cluster: Cluster | None  # None for the graph's own mesh
    regions: tuple[Block, ...]
    origin: Op | Move | None  # in a program: the graph's op, or the move, that this is a step of

    @property
    def kind(self) -> str:
        return self.sig.kind

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.sig.attrs

    @property
    def name(self) -> str:
        return f"{self.sig.kind}_{self.id}"

    @property
    def place(self) -> str:
        """The op and its source line, for error messages."""
        return f"{self.location} ({self.name})" if self.location else self.name

    def __repr__(self) -> str:
        return self.name


# These two are functions because a class with an `__init__` is a third slower to call.
def new_value(value_type: TensorType, op: Op | None = None, label: str = "") -> Value:
    x = Value()
    x.type, x.op, x.label = value_type, op, label
    return x


def new_op(
    sig: Signature,
    operands: Sequence[Value],
    id: int,
    location: Location | None = None,
    cluster: Cluster | None = None,
    regions: tuple[Block, ...] = (),
    origin: Op | Move | None = None,
) -> Op:
    """An op with fresh results."""
    op = Op()
    op.sig = sig
    op.operands = operands
    op.id = id
    op.location = location
    op.cluster = cluster
    op.regions = regions
    op.origin = origin
    types = sig.results
    if len(types) == 1:  # as nearly all have, so `new_value` is spelled out
        x = Value()
        x.type = types[0]
        x.op = op
        x.label = ""
        op.results = (x,)
    else:
        op.results = tuple(map(new_value, types, [op] * len(types)))
    return op


class Move(NamedTuple):
    """Why a program relayouts: `user` (None for a result) wants the graph's `value` in another layout."""

    value: Value
    source: Layout
    target: Layout
    user: Op | None


class Block:
    """Ops in the order that they run. They may use the values of enclosing blocks."""

    __slots__ = ("args", "ops", "results")

    def __init__(self, args: Iterable[Value] = ()) -> None:
        self.args = list(args)
        self.ops: list[Op] = []
        self.results: Sequence[Value] = ()

    def walk(self) -> Iterator[Op]:
        """Every op, each before those in its regions."""
        return self._walk_nested() if any(map(regions_of, self.ops)) else iter(self.ops)

    def signatures(self) -> Iterable[Signature]:
        """Each distinct signature in `walk`, in order."""
        return dict.fromkeys(map(sig_of, self.walk()))

    def _walk_nested(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def captures(self) -> list[Value]:
        """The values of enclosing blocks that this one uses."""
        used = [x for op in self.ops for x in inputs_of(op)]
        own = {*self.args, *(x for op in self.ops for x in op.results)}
        return [x for x in dict.fromkeys([*used, *self.results]) if x not in own]


def inputs_of(op: Op) -> Sequence[Value]:
    """The op's operands, and all that its regions capture."""
    if not op.regions:
        return op.operands
    return [*op.operands, *(x for region in op.regions for x in region.captures())]


def has_effects(op: Op) -> bool:
    return op.sig.expander.has_effects or any(has_effects(inner) for r in op.regions for inner in r.ops)


@dataclasses.dataclass(eq=False)
class Function:
    """What a `call` op with no region names in its `callee` attribute."""

    body: Block
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
